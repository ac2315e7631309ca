#include "server/http/watched_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "base/file.h"
#include "base/log.h"

static double seconds_since(struct timespec then)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    return (double)(now.tv_sec - then.tv_sec) + (double)(now.tv_nsec - then.tv_nsec) * 1e-9;
}

enum status watched_file_read(struct watched_file *file, bool *changed, struct error *err)
{
    struct stat status;
    char *text;
    size_t size;

    *changed = false;
    if (file->is_pipe)
        return OK;
    if (stat(file->path, &status) != 0)
        return fail(err, ERR_SYSTEM, "cannot open %s: %s", file->path, strerror(errno));
    if (file->text && !S_ISREG(status.st_mode)) /* opening a pipe could block for ever */
        return fail(err, ERR_SYSTEM, "%s is no longer a regular file", file->path);
    TRY(file_read(file->path, file->max_bytes, &text, &size, err));
    file->is_pipe = !S_ISREG(status.st_mode);

    /* The time is taken again, so that it is no earlier than the bytes that were read. */
    file->age = stat(file->path, &status) == 0 ? seconds_since(status.st_ctim) : 0;
    *changed = !file->text || size != file->size || memcmp(text, file->text, size) != 0;
    if (*changed)
        file->complaint.message[0] = '\0';
    free(file->text);
    file->text = text;
    file->size = size;
    return OK;
}

void watched_file_complain(struct watched_file *file, const struct error *err, const char *kept)
{
    if (strcmp(err->message, file->complaint.message) != 0)
        log_line(LOG_WARNING, "%s; keeping %s", err->message, kept);
    file->complaint = *err;
}
