/* stored.h - a matrix as a file holds it: where its values, scales and zero points lie. */
#pragma once

#include "experts/formats/matrix.h"
#include "experts/storage/view.h"

/* How integer codes share 32-bit words, where a row's bytes cannot simply be read in order. The
 * strides of the values' view are then from one word to the next. */
enum packing {
    PACKING_NONE,
    PACKING_INPUTS, /* a word has consecutive inputs of one row, from its low bits up, as in GPTQ */
    PACKING_OUTPUTS, /* its nibbles are one input of rows 0, 2, 4, 6, 1, 3, 5 and 7, as in AWQ */
};

/* [rows][cols], outputs by inputs. A vector is one row. No rows means no matrix. */
struct stored {
    size_t rows, cols;
    struct view values;
    enum packing packing;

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

    /* NVFP4 has one more scale, for the whole matrix. Some writers store its reciprocal. */
    struct view matrix_scale;
    bool matrix_scale_divides;

    /* Zero points, as wide as the codes. A 32-bit word has those of 8 or 4 consecutive rows, so for
     * 4 bits they are [(first_row + r) / 8][c / block_cols]. With PACKING_OUTPUTS, the rows are in
     * the same order as in a word of codes. zero_offset is added to each. */
    struct view zeros;
    unsigned zero_offset;

    /* None, or [cols] of I32: the scale block of each input, in place of c / block_cols. Unless
     * reordered is set, the two must agree. If it is, the matrix is loaded with its columns sorted
     * by block, and its inputs are to be put in the same order. See stored_order. */
    struct view groups;
    bool reordered;

    /* If deviation is not 0 there is no file: values are drawn from a normal distribution, and
     * rounded to values.type, which is F32 or BF16. */
    float deviation;
    uint64_t seed;
};

/* The shape, with no panels yet, of the smallest matrix that holds these values exactly. That is
 * f32 if no quantized format can hold them with their scales. */
struct matrix stored_shape(const struct stored *stored);

/* The bits of one of the matrix's integer codes, or of a zero point. */
static inline unsigned stored_code_bits(const struct stored *stored)
{
    return formats[storage_types[stored->values.type].format].bits;
}

/* Where a row's code or zero point lies among those in its word, counted from the low bits. */
static inline uint32_t stored_place_in_word(enum packing packing, uint32_t per_word, uint32_t row)
{
    return packing == PACKING_OUTPUTS ? row % 2 * 4 + row % 8 / 2 : row & (per_word - 1);
}

/* The number of scale blocks along a row; 0 if the matrix has no separate scales. */
static inline size_t stored_scale_blocks(const struct stored *stored)
{
    return stored->scales.name ? divide_up(stored->cols, stored->block_cols) : 0;
}
