/* array_view.h - an array as it arrived: in its sender's type and order, inside a body or a file.
 */
#pragma once

#include "base/workers.h"
#include "wire/safetensors.h"
#include "wire/shape.h"

struct array_view {
    const char *name; /* for messages */
    const char *data; /* borrowed; need not be aligned */
    enum dtype dtype; /* F64, F32, F16, BF16, I64 or I32 */
    struct shape shape;
    bool column_major, big_endian;
};

/* A view of a tensor that safetensors_parse found in file. It points into file, and has no name. */
struct array_view view_of_safetensor(const void *file, const struct safetensor *tensor);

/* The nth value in row-major order as a double, whatever the view's type, layout and byte order. */
double view_value(const struct array_view *view, size_t nth);

/* Converts a float array, of rank 1 or more, to f32 in out, in row-major order. A value that is not
 * finite in f32 is ERR_INVALID. The workers, which may be NULL, share a large array. */
MUST_CHECK enum status view_to_f32(const struct array_view *view, float *out,
                                   struct workers *workers, struct error *err);
