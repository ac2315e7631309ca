/* gguf_tensor.h - seeded random tensors in GGUF's types, beside the values that they stand for.
 *
 * The values are worked out from each type's definition, and with none of the engine's code.
 */
#pragma once

#include "experts/formats/format.h"
#include "experts/moed.h"

struct block_type {
    const char *name;      /* GGUF's */
    enum format_id format; /* the format in which the engine keeps it, for tolerance.h */
    size_t values, bytes;  /* of one block */

    /* Fills one block with random weights of about that size, and gives their exact values. */
    void (*draw)(double size, uint8_t *block, double *values);
};

/* The list ends with an entry that has no name. */
extern const struct block_type block_types[];

struct random_tensor {
    struct moed_tensor tensor;
    const struct block_type *type;
    double *values; /* [count][rows][cols], of the order of 1 / sqrt(cols) */
};

/* cols is a whole number of the type's blocks. Each matrix is followed by gap bytes of 0xff, which
 * is NaN in every float type. */
struct random_tensor random_tensor_create(const char *type, size_t count, size_t rows, size_t cols,
                                          size_t gap);
void random_tensor_destroy(struct random_tensor *tensor);

/* y[rows] = the tensor's nth matrix times x[cols] */
void random_tensor_multiply(const struct random_tensor *tensor, size_t nth, const double *x,
                            double *y);
