/* stored.h - a matrix as a file holds it: where its values, scales and zero points lie. */
#pragma once

#include "experts/formats/matrix.h"
#include "experts/storage/view.h"

/* [rows][cols], outputs by inputs. A vector is one row. No rows means no matrix. */
struct stored {
    size_t rows, cols;
    struct view values;

    /* The scales, if they lie in a tensor of their own. A scale block is the weights that share one
     * scale. Weight [r][c] takes
     *
     *     scales[(first_row + r) / block_rows][c / block_cols]
     *
     * first_row is 0, unless this matrix is the second half of a fused one and begins inside a
     * scale block.
     */
    struct view scales;
    size_t block_rows, block_cols, first_row;

    /* int4 zero points: 32-bit words [(first_row + r) / 8][c / block_cols], a nibble for each r. */
    struct view zeros;

    /* If deviation is not 0 there is no file: values are drawn from a normal distribution, and
     * rounded to values.type, which is F32 or BF16. */
    float deviation;
    uint64_t seed;
};

/* The shape, with no panels yet, of the smallest matrix that holds these values exactly. */
struct matrix stored_shape(const struct stored *stored);

/* The number of scale blocks along a row; 0 if the matrix has no separate scales. */
static inline size_t stored_scale_blocks(const struct stored *stored)
{
    return stored->scales.name ? divide_up(stored->cols, stored->block_cols) : 0;
}
