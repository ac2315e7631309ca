/* model_file.h - opens a model's files, and says what is wrong with them. */
#pragma once

#include <jansson.h>
#include <sys/stat.h>

#include "base/error.h"

enum { MAX_JSON_MIB = 64 }; /* a config may list every tensor that is not quantized */

typedef enum status file_parser(const void *bytes, size_t size, void *context, struct error *err);

/* Opens a file for reading. Errors begin with the path, and an absent file is ERR_NOT_FOUND. A
 * link that leads nowhere is ERR_INVALID. */
MUST_CHECK enum status file_open(const char *path, int *fd, struct error *err);

/* Maps a regular file that is not empty, passes its bytes to parse, and closes it again. Only the
 * pages that parse touches are read. Errors, parse's too, begin with the path, as for file_open. On
 * success, *seen gets the file's status from before the parsing, unless seen is NULL. */
MUST_CHECK enum status file_parse(const char *path, file_parser *parse, void *context,
                                  struct stat *seen, struct error *err);

/* Fails if the file is gone, or if its size or times differ from those in seen. */
MUST_CHECK enum status file_check_unchanged(const char *path, const struct stat *seen,
                                            struct error *err);

/* A file_parser for a JSON object, as Python and text editors save one. context is a json_t **,
 * which receives the object. Every number becomes a real, and a bare Infinity or NaN becomes {}.
 * Fails for any other JSON, or over MAX_JSON_MIB. */
MUST_CHECK enum status file_parse_json(const void *bytes, size_t size, void *context,
                                       struct error *err);

/* Always fails, with ERR_MEMORY and the message for memory that ran out while opening a model. */
static inline enum status no_memory_to_open(struct error *err)
{
    return fail(err, ERR_MEMORY, "out of memory while opening the model");
}
