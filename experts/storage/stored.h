/* stored.h - a matrix as a file holds it: the storage types, and where its parts lie. */
#pragma once

#include "experts/formats/matrix.h"

enum storage {
    STORAGE_F32,
    STORAGE_F16,
    STORAGE_BF16,

    /* Blocks that carry their own scales, as in GGUF. */
    STORAGE_Q8_0,
    STORAGE_Q4_0,
    STORAGE_Q4_1,
    STORAGE_Q5_0,
    STORAGE_Q5_1,
    STORAGE_Q4_K,
    STORAGE_Q5_K,
    STORAGE_Q6_K,
    STORAGE_MXFP4,

    /* Codes with their scales in another tensor, as in safetensors. Low nibble first. */
    STORAGE_E4M3,
    STORAGE_E2M1,
    STORAGE_INT4, /* worth code - 8, or code - zero point */
    STORAGE_E8M0, /* a scale: 2^(byte - 127) */

    STORAGE_COUNT,
};

/* Turns a row of so many values into steps. Scales that lie in another tensor are given as 1. */
typedef void storage_decoder(const uint8_t *row, size_t values, struct quant_step *steps);

struct storage_type {
    const char *name;
    unsigned block_values, block_bytes; /* a row is a whole number of blocks */
    enum format_id format;              /* the one with the same codes */
    storage_decoder *decode;            /* NULL for plain floats */
};

extern const struct storage_type storage_types[STORAGE_COUNT];

/* The bytes that so many consecutive values take, with the last block counted whole. */
static inline size_t storage_bytes(enum storage type, size_t values)
{
    return divide_up(values, storage_types[type].block_values) * storage_types[type].block_bytes;
}

/* A two-dimensional array in an open file. Whoever makes one has checked that it lies inside. */
struct view {
    const char *path, *name; /* of the file and the tensor; no name means no tensor */
    int fd;
    enum storage type;
    uint64_t offset;      /* of element [0][0] */
    uint64_t row_stride;  /* bytes from one row to the next */
    uint64_t cell_stride; /* bytes from one column to the next; 0 if rows are contiguous */
};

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
     * rounded to values.type, which is a float type. */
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
