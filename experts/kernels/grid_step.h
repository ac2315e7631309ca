/* grid_step.h - reads the planes of a step whose weights are entries of a grid: see codebook.h. */
#pragma once

#include "experts/kernels/vector.h"

/* Loads the header's plane that holds bit 8 + bit of one plane of indexes, for the rows of vector
 * v. It has the whole group's bits: the cursor's step has bit cursor_place of each byte. */
static ALWAYS_INLINE vu32 load_high_bits(const struct format *f, const struct step_cursor *at,
                                         size_t plane, size_t bit, size_t v)
{
    size_t nth = plane * codebook_high_bits(format_codebook(f)) + bit;

    return load_words(plane_at(at->header + format_high_bits_offset(f), 4, nth, v));
}

/* The step's plane of signs, for the rows of vector v. */
static ALWAYS_INLINE vu32 load_signs(const struct format *f, const struct step_cursor *at, size_t v)
{
    return load_words(plane_at(at->step, 4, codebook_index_planes(format_codebook(f)), v));
}
