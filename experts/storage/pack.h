/* pack.h - a step into its place in a matrix, as format.h draws it. */
#pragma once

#include "experts/formats/matrix.h"
#include "experts/storage/step.h"

/* Packs the step whose first weight is [top][left], in the matrix's unpacked format. Threads may
 * pack different steps at once. Fails only for want of memory. */
MUST_CHECK bool pack_step(const struct matrix *m, size_t top, size_t left, const struct step *step);

/* Fetches a step's place into the cache, if the matrix has that step. */
void pack_prefetch(const struct matrix *m, size_t top, size_t left);
