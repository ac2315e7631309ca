/* tiles.h - the scales and zero points that lie in tensors of their own, for part of a matrix. */
#pragma once

#include "experts/storage/stored.h"

struct tiles {
    const struct stored *stored;
    struct area area; /* of the weights that they serve */
    struct cells scales, zeros;
};

/* The memory for an area of this size or less; a multiple of CACHE_LINE. */
size_t tiles_room(const struct stored *stored, size_t rows, size_t cols);

/* The tiles borrow room. met_zeros is as for view_read. */
MUST_CHECK enum status tiles_read(struct tiles *tiles, const struct stored *stored,
                                  struct area area, uint8_t *room, bool *met_zeros,
                                  struct error *err);

/* Gives a step the scales of one column of the panel that begins at row top, and the negated zero
 * points as its mins. Rows below the matrix get 0. */
void tiles_fill(const struct tiles *tiles, size_t top, size_t col, struct step *step);

/* Multiplies some columns of a step of bare codes, as floats, by what tiles_fill gave it. */
void tiles_apply(struct step *floats, size_t first, size_t end);
