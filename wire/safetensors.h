/* safetensors.h - the tensors in a safetensors file or request body that is in memory.
 *
 * The format is a 64-bit length, that many bytes of JSON, and the data, all little-endian.
 */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "wire/dtype.h"

enum { SAFETENSORS_MAX_RANK = 8 };

struct safetensor {
    const char *name, *dtype_name; /* UTF-8; they last only as long as the visit */
    enum dtype dtype;
    size_t rank;
    uint64_t shape[SAFETENSORS_MAX_RANK];
    size_t offset, bytes; /* the data; offset is from the file's start, and need not be aligned */
};

typedef enum status safetensors_visit(void *context, const struct safetensor *tensor,
                                      struct error *err);

/* Visits each tensor in the header's order, until a visit fails. A name may come twice.
 *
 * Nothing is trusted: a visited tensor lies inside the size bytes, and its length fits its shape
 * unless it is DTYPE_OTHER. Only the header is read, one entry at a time, so memory stays within a
 * small multiple of its longest string. A malformed input is ERR_INVALID; the caller adds what the
 * input was. */
MUST_CHECK enum status safetensors_parse(const void *bytes, size_t size, safetensors_visit *visit,
                                         void *context, struct error *err);
