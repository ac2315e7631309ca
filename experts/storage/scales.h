/* scales.h - reads the scales and zero points that lie in tensors of their own, for an area of a
 * matrix. */
#pragma once

#include "experts/storage/stored.h"

struct scales {
    const struct stored *stored;
    struct area area; /* of the weights that they serve */
    struct cells values, zeros;
    float matrix_scale; /* NVFP4's, as a factor */
};

/* The memory that scales_read needs for an area of this size or less; a multiple of CACHE_LINE. */
size_t scales_room(const struct stored *stored, size_t rows, size_t cols);

/* Reads the scales and zero points of an area of weights into room, which must outlast `scales`.
 * met_zeros is as for view_read. It also reads NVFP4's scale for the whole matrix, and fails if
 * that is not finite. */
MUST_CHECK enum status scales_read(struct scales *scales, const struct stored *stored,
                                   struct area area, uint8_t *room, bool *met_zeros,
                                   struct error *err);

/* Sets a step's scales to those of column col, for the panel that begins at row top, and its mins
 * to the negated zero points. Rows past the end of the matrix get a scale of 0. Where the file has
 * no zero points, integers get the middle of their range. */
void scales_fill(const struct scales *scales, size_t top, size_t col, struct step *step);

/* As scales_fill, for NVFP4: the step gets the matrix's scale, and the two E4M3 subscales from
 * column col on. Returns false if one of those is negative or NaN. */
bool scales_fill_nvfp4(const struct scales *scales, size_t top, size_t col, struct step *step);

/* Dequantizes columns first to end - 1 of a step of unscaled values, in place, with the scales and
 * zero points that scales_fill put in the step. The values are those of floats_dequantize for the
 * matrix's own type. */
void scales_apply(const struct stored *stored, struct step *floats, size_t first, size_t end);
