/* watched_file.h - a small file, such as a key or a certificate, that may change while moed runs.
 *
 * A change is found by comparing the file's bytes. So it makes no difference whether the file is
 * rewritten, renamed into place, or reached through a link that is replaced, as in Kubernetes.
 */
#pragma once

#include <stdbool.h>

#include "base/error.h"

/* Set path and max_bytes, and zero the rest. One thread at a time may use it. */
struct watched_file {
    const char *path;
    size_t max_bytes;

    char *text; /* as last read, followed by a NUL; the owner frees it */
    size_t size;
    double age;             /* seconds from the file's last change to that reading */
    bool is_pipe;           /* a pipe can be read only once, so it never changes */
    struct error complaint; /* the last one logged since the file changed, or "" */
};

/* Reads the file into file->text, and sets *changed if it differs from the last reading or there
 * was none. A pipe is read only the first time. A failure leaves the text as it was. */
MUST_CHECK enum status watched_file_read(struct watched_file *file, bool *changed,
                                         struct error *err);

/* Logs that the file cannot be used because of err, and that kept stays in force. The same
 * complaint is not logged again until the file has changed. */
void watched_file_complain(struct watched_file *file, const struct error *err, const char *kept);
