/* dtype.h - the types of an array's values, in request bodies and in checkpoints. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum dtype {
    DTYPE_F64,
    DTYPE_F32,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_F8_E4M3,
    DTYPE_F8_E8M0,
    DTYPE_I64,
    DTYPE_I32,
    DTYPE_I8,
    DTYPE_U8,
    DTYPE_OTHER, /* any type that moed cannot read, so the size of its values is unknown */
};

struct dtype_info {
    const char *name; /* as safetensors spells it */
    size_t bytes;
};

extern const struct dtype_info dtypes[DTYPE_OTHER];

/* Whether the type is a float of 16 bits or more. The 8-bit floats do not count. */
static inline bool dtype_is_float(enum dtype dtype)
{
    return dtype == DTYPE_F64 || dtype == DTYPE_F32 || dtype == DTYPE_F16 || dtype == DTYPE_BF16;
}
