/* array.h - an array in memory that is to be sent, and the type to send it in. */
#pragma once

#include "base/error.h"
#include "base/workers.h"
#include "wire/dtype.h"
#include "wire/shape.h"

struct named_array {
    const char *name;   /* written as it is, so it has no character that JSON would escape */
    const void *values; /* row-major: int32_t for I32, none negative; else float */
    enum dtype dtype;   /* to send it as: F32, F16, BF16 or I32 */
    struct shape shape;
};

/* The size of the values as they are sent. */
static inline size_t array_bytes(const struct named_array *array)
{
    return shape_values(&array->shape) * dtypes[array->dtype].bytes;
}

/* Writes the array's values in its dtype, array_bytes in all, to out, which need not be aligned. A
 * value that F16 or BF16 cannot hold, or NaN in those types, is ERR_OVERFLOW. The workers, which
 * may be NULL, share a large array. */
MUST_CHECK enum status array_write(const struct named_array *array, char *out,
                                   struct workers *workers, struct error *err);

/* The index of the first value that is NaN, or whose magnitude reaches limit. There must be one. */
size_t first_beyond(const float *values, float limit);
