/* narrow.h - halves a packed f32 matrix whose values are all bf16. */
#pragma once

#include "experts/formats/matrix.h"

/* If every weight of a packed f32 matrix is exactly a bf16, repacks the matrix as bf16, in the
 * first half of each share. Otherwise it changes nothing. This suits routers: they are trained in
 * bf16, but GGUF stores them as F32, so only their values can tell. */
void narrow_if_exact(struct matrix *m);
