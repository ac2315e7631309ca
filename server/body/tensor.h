/* tensor.h - the arrays in requests and replies, whatever the body format. */
#pragma once

#include "server/body/shape.h"
#include "server/work/budget.h"
#include "server/work/workers.h"

/* An array as it was sent. */
struct tensor {
    const char *name;
    const char *data; /* NULL if it was not sent; need not be aligned */
    enum dtype dtype; /* F64, F32, F16, BF16, I64 or I32 */
    struct shape shape;
    bool column_major, big_endian;
    struct buffer buffer; /* once this is not empty, data is here and in row-major f32 */
};

static inline bool dtype_is_float(enum dtype dtype)
{
    return dtype == DTYPE_F64 || dtype == DTYPE_F32 || dtype == DTYPE_F16 || dtype == DTYPE_BF16;
}

/* The nth value in row-major order. */
double tensor_value(const struct tensor *tensor, size_t nth);

/* Moves the values of a float tensor, of rank 1 or more, to tensor->buffer. One that is not finite
 * in f32 is ERR_INVALID. */
MUST_CHECK enum status tensor_to_f32(struct tensor *tensor, struct budget *budget,
                                     struct workers *workers, struct error *err);

/* An array to send. */
struct result {
    const char *name;
    const void *values; /* int32_t for I32, none negative; else float */
    enum dtype dtype;   /* to send it as: F32, F16, BF16 or I32 */
    struct shape shape;
};

static inline size_t result_bytes(const struct result *result)
{
    return shape_values(&result->shape) * dtypes[result->dtype].bytes;
}

/* out need not be aligned. A value that its dtype cannot hold is ERR_OVERFLOW. */
MUST_CHECK enum status result_write(const struct result *result, char *out, struct workers *workers,
                                    struct error *err);
