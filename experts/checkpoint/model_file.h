/* model_file.h - opening a model's files, and saying what is wrong with them. */
#pragma once

#include <jansson.h>
#include <sys/stat.h>

#include "base/error.h"

enum { MAX_JSON_MIB = 64 }; /* a config may list every tensor that is not quantized */

typedef enum status file_parser(const void *bytes, size_t size, void *context, struct error *err);

/* Opens a file for reading. Errors begin with the path, and an absent file is ERR_NOT_FOUND. A
 * link that leads nowhere is ERR_INVALID. */
MUST_CHECK enum status file_open(const char *path, int *fd, struct error *err);

/* Shows a regular file's bytes to parse; only the pages that it touches are read. Errors are as
 * for file_open. Unless seen is NULL, a success sets it to the file's status before the reading. */
MUST_CHECK enum status file_parse(const char *path, file_parser *parse, void *context,
                                  struct stat *seen, struct error *err);

/* Fails if the file is gone, or if its size or times are no longer those seen. */
MUST_CHECK enum status file_check_unchanged(const char *path, const struct stat *seen,
                                            struct error *err);

/* A file_parser for a JSON object as Python and text editors save one. context is a json_t **.
 * Every number becomes a real, and a bare Infinity or NaN becomes {}. */
MUST_CHECK enum status file_parse_json(const void *bytes, size_t size, void *context,
                                       struct error *err);

static inline enum status no_memory_to_open(struct error *err)
{
    return fail(err, ERR_MEMORY, "out of memory while opening the model");
}
