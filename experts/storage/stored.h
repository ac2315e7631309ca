/* stored.h - a matrix as a file holds it: where its values, scales and zero points lie. */
#pragma once

#include "experts/formats/matrix.h"
#include "experts/storage/view.h"

/* [rows][cols], outputs by inputs. A vector is one row. No rows means no matrix. */
struct stored {
    size_t rows, cols;
    struct view values;

    /* Element [r][c] takes scales[(first_row + r) / tile_rows][c / tile_cols]. first_row is not 0
     * where this matrix is the second half of a fused one, and the cut falls inside a tile. */
    struct view scales;
    size_t tile_rows, tile_cols, first_row;

    /* int4 zero points: 32-bit words [(first_row + r) / 8][c / tile_cols], a nibble for each r. */
    struct view zeros;

    /* If deviation is not 0 there is no file: values are drawn from a normal distribution, and
     * rounded to values.type, which is F32 or BF16. */
    float deviation;
    uint64_t seed;
};

/* The shape, with no panels yet, of the smallest matrix that holds these values exactly. */
struct matrix stored_shape(const struct stored *stored);

/* How many scales a row has in another tensor. */
static inline size_t stored_tiles(const struct stored *stored)
{
    return stored->scales.name ? divide_up(stored->cols, stored->tile_cols) : 0;
}
