/* gguf.h - the metadata and tensors of a GGUF file that is in memory. */
#pragma once

#include <jansson.h>

#include "base/error.h"
#include "experts/storage/stored.h"

enum { GGUF_MAX_RANK = 4 };

struct gguf_tensor {
    const char *name;      /* lasts only as long as the visit */
    const char *type_name; /* such as "Q4_K" */
    enum storage storage;  /* STORAGE_COUNT for a type that moed does not read */
    size_t rank;
    uint64_t shape[GGUF_MAX_RANK]; /* slowest first, as in safetensors: the file has it reversed */
    size_t offset, bytes;          /* counted from the file's first byte; 0 bytes if unreadable */
};

typedef enum status gguf_visit(void *context, const struct gguf_tensor *tensor, struct error *err);

/* Adds the file's numbers (as reals), booleans, short strings and short arrays of numbers to the
 * object metadata, then visits each tensor until a visit fails. Other arrays, which are mostly the
 * tokenizer, become empty objects.
 *
 * Nothing is trusted: a visited tensor lies inside the size bytes, and its rows are whole blocks.
 * A malformed input is ERR_INVALID; the caller adds what the input was. */
MUST_CHECK enum status gguf_parse(const void *bytes, size_t size, json_t *metadata,
                                  gguf_visit *visit, void *context, struct error *err);
