/* pack.h - writes a decoded step to its place in a packed matrix, as format.h draws it. */
#pragma once

#include "experts/formats/bf12.h"
#include "experts/formats/matrix.h"
#include "experts/storage/step.h"

/* Packs the step whose first weight is [top][left] into the matrix, with its share of its group's
 * header. The step is in format_unpacked of the matrix's format. A group's steps must come in
 * order, but threads may pack different groups at once. Only 12-bit bf16 uses spills. */
void pack_step(const struct matrix *m, size_t top, size_t left, const struct step *step,
               struct spill_area *spills);

/* Prefetches the memory that pack_step will write for [top][left], if the matrix has that row. */
void pack_prefetch(const struct matrix *m, size_t top, size_t left);
