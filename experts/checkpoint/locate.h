/* locate.h - finds where one matrix lies among the tensors, with the scales of its quantization. */
#pragma once

#include "experts/checkpoint/names.h"

/* The matrix or vector to look for. */
struct wanted {
    const char *name;  /* as if unquantized; scales and zero points add suffixes to it */
    size_t rows, cols; /* outputs and inputs; a vector is one row */
    size_t stack, at;  /* the tensor holds stack matrices (0: just one), and this is number at */
    bool transposed;   /* the file has [cols][rows] */
};

/* Finds the wanted matrix, in any of the types of docs/formats.md, and marks its tensors as
 * used. Fails if a tensor is missing, has another shape, or has a type that moed does not read. */
MUST_CHECK enum status locate_matrix(struct catalog *c, const struct model_config *config,
                                     const struct wanted *w, struct stored *matrix,
                                     struct error *err);

/* The same for a vector of w->cols floats, such as a bias. Vectors are never quantized. */
MUST_CHECK enum status locate_vector(struct catalog *c, const struct wanted *w,
                                     struct stored *vector, struct error *err);

/* The same for a table of whole numbers, with cols in each of up to MAX_VOCAB_SIZE rows. */
MUST_CHECK enum status locate_table(struct catalog *c, const char *name, size_t cols,
                                    struct stored *table, struct error *err);

/* Narrows a fused matrix to its gate rows (half 0) or its up rows (half 1). If interleaved is set,
 * the two alternate row by row. Otherwise all the gate's rows come first. Fails if the
 * quantization's packing or scale blocks tie the two halves together. */
MUST_CHECK enum status take_half(struct stored *matrix, unsigned half, bool interleaved,
                                 struct error *err);
