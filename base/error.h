/* error.h - how a function says that it failed, and why.
 *
 * Bad input returns a status and fills the caller's struct error; a broken invariant asserts.
 */
#pragma once

#include "base/compiler.h"

/* All but the last are also the statuses of experts/moed.h, which has the same numbers. */
enum status {
    OK,
    ERR_USAGE,   /* the command line, environment or option file is wrong */
    ERR_INVALID, /* a request or a checkpoint is malformed, or not understood */
    ERR_SYSTEM,  /* a system call failed */
    ERR_MEMORY,
    ERR_NOT_FOUND,
    ERR_TOO_LARGE,
    ERR_OVERFLOW, /* a result is not finite */
    ERR_CANCELLED,
    ERR_BUSY, /* trying again can work */
};

struct error {
    char message[1024]; /* one line for the user, naming the thing and the numbers */
};

/* Writes a formatted message into err. The arguments may include err's old message. */
PRINTF(2, 3) void error_set(struct error *err, const char *format, ...);

/* Writes the message and yields status: `return fail(err, ERR_INVALID, "...", ...);`
 * It is a macro so that compilers and analysers see which status comes back. */
#define fail(err, status, ...) (error_set(err, __VA_ARGS__), (status))

/* Returns a failure to the caller. Only for functions that hold nothing to release. */
#define TRY(call)                    \
    do {                             \
        enum status tried_ = (call); \
        if (tried_ != OK)            \
            return tried_;           \
    } while (0)
