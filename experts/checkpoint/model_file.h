/* model_file.h - opening a model's files, and saying what is wrong with them. */
#pragma once

#include <jansson.h>

#include "base/error.h"

enum { MAX_JSON_MIB = 64 }; /* a config may list every tensor that is not quantized */

typedef enum status file_parser(const void *bytes, size_t size, void *context, struct error *err);

/* Shows a regular file's bytes to parse; only the pages that it touches are read. Errors begin
 * with the path, and an absent file is ERR_NOT_FOUND. If fd is not NULL, it is set while parse
 * runs, and the file stays open after a success. */
MUST_CHECK enum status file_parse(const char *path, file_parser *parse, void *context, int *fd,
                                  struct error *err);

/* A file_parser for a JSON object as Python and text editors save one. context is a json_t **.
 * Every number becomes a real, and a bare Infinity or NaN becomes {}. */
MUST_CHECK enum status file_parse_json(const void *bytes, size_t size, void *context,
                                       struct error *err);

static inline enum status no_memory_to_open(struct error *err)
{
    return fail(err, ERR_MEMORY, "out of memory while opening the model");
}
