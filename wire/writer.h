/* writer.h - named arrays in, and the bytes of a body out. Each format's writer is one file here,
 * and allocates nothing. */
#pragma once

#include "wire/array.h"

#define JSON_TYPE        "application/json"
#define SAFETENSORS_TYPE "application/x-safetensors"
#define NPY_TYPE         "application/x-npy"

struct array_writer {
    const char *media_type;
    bool one_array; /* the format holds only the first array, without its name */

    /* The most bytes that write can need for these arrays. Their values are not read. */
    size_t (*room)(const struct named_array *arrays, size_t count);

    /* Writes one or more arrays to out, and sets *size. It fails only as array_write does. workers
     * may be NULL. */
    enum status (*write)(const struct named_array *arrays, size_t count, struct workers *workers,
                         char *out, size_t *size, struct error *err);
};

/* An object with nested lists for each array. It prints floats in f32, whatever their dtype. */
extern const struct array_writer json_writer;

/* It writes the arrays' data in reverse order. So all are aligned, provided that only the first
 * array has 16-bit values. */
extern const struct array_writer safetensors_writer;

/* For an array of floats. NumPy has no bf16, so that is written as f32. */
extern const struct array_writer npy_writer;
