#include "base/file.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum status file_read(const char *path, size_t limit, char **text, size_t *size, struct error *err)
{
    FILE *file = fopen(path, "rbe");
    enum status status = OK;

    if (!file)
        return fail(err, ERR_SYSTEM, "cannot open %s: %s", path, strerror(errno));

    char *bytes = malloc(limit + 1); /* pages that stay untouched cost nothing */
    *size = bytes ? fread(bytes, 1, limit + 1, file) : 0;
    if (!bytes)
        status = fail(err, ERR_MEMORY, "no memory to read %s", path);
    else if (ferror(file))
        status = fail(err, ERR_SYSTEM, "cannot read %s: %s", path, strerror(errno));
    else if (*size > limit)
        status = fail(err, ERR_TOO_LARGE, "%s is larger than %zu bytes", path, limit);
    fclose(file);
    if (status != OK) {
        free(bytes);
        return status;
    }
    bytes[*size] = '\0';
    *text = bytes;
    return OK;
}
