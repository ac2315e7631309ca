/* gguf.h - parses the header of a GGUF file that is in memory: its metadata and its list of
 * tensors. */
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
    uint64_t shape[GGUF_MAX_RANK]; /* outermost axis first; the file has the reverse */
    size_t offset, bytes;          /* from the file's start; bytes is 0 for an unreadable type */
};

typedef enum status gguf_visit(void *context, const struct gguf_tensor *tensor, struct error *err);

/* Adds the file's metadata to the JSON object metadata, and then calls visit for each tensor until
 * a call fails. Numbers become JSON reals, and strings are cut to 255 bytes. Arrays of up to 1,024
 * numbers are kept. Other arrays, which are mostly the tokenizer's, become empty objects.
 *
 * Nothing is trusted: a visited tensor lies inside the size bytes, and its rows are whole
 * quantization blocks. A malformed input is ERR_INVALID, and the caller adds the file's name to the
 * message. */
MUST_CHECK enum status gguf_parse(const void *bytes, size_t size, json_t *metadata,
                                  gguf_visit *visit, void *context, struct error *err);
