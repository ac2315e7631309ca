/* pack.h - a step into its place in a matrix, as format.h draws it. */
#pragma once

#include "experts/formats/bf12.h"
#include "experts/formats/matrix.h"
#include "experts/storage/step.h"

/* Packs the step whose first weight is [top][left], in the matrix's unpacked format. Threads may
 * pack different steps at once. Only 12-bit bf16 uses spills. */
void pack_step(const struct matrix *m, size_t top, size_t left, const struct step *step,
               struct spill_area *spills);

/* Fetches a step's place into the cache, if the matrix has that step. */
void pack_prefetch(const struct matrix *m, size_t top, size_t left);
