/* file.h - reading a small file whole. */
#pragma once

#include "base/error.h"

/* Reads a whole file into new memory. Works on pipes and in /proc too. *text ends with a NUL that
 * *size does not count; free it. More than limit bytes is ERR_TOO_LARGE. */
MUST_CHECK enum status file_read(const char *path, size_t limit, char **text, size_t *size,
                                 struct error *err);
