/* budget.h - the one memory budget, for bodies, decoded tensors and unsent replies.
 *
 * Memory is counted before it is allocated. Large buffers are kept for reuse, inside the same
 * budget, so that a steady load causes no page faults. Any thread may call.
 */
#pragma once

#include "base/error.h"

struct budget;

/* All zeros is a buffer that holds nothing. */
struct buffer {
    char *bytes; /* aligned for any type; not zeroed */
    size_t capacity;
    struct budget *budget;
};

/* A buffer is only granted if it leaves as much again free, up to an eighth of the budget, so
 * large requests cannot shut out small ones. An upload leaves three times that, so that uploads
 * cannot take the memory needed to decode them. */
enum purpose { FOR_WORK = 1, FOR_UPLOAD = 3 };

/* An unused budget always grants an upload of BODY_EIGHTHS, and work of REQUEST_EIGHTHS in all. */
enum { BODY_EIGHTHS = 2, REQUEST_EIGHTHS = 5 };

struct budget *budget_create(size_t bytes); /* NULL on failure */
void budget_destroy(struct budget *budget);

/* The bytes that buffers hold now. */
size_t budget_used(struct budget *budget);

/* Fills an empty buffer, or fails with ERR_BUSY or ERR_MEMORY. */
MUST_CHECK enum status buffer_take(struct buffer *buffer, struct budget *budget, size_t size,
                                   enum purpose purpose, struct error *err);

/* For any allocation that fails while a request is served. */
#define out_of_memory(err) fail(err, ERR_MEMORY, "out of memory; try again")

/* Leaves the buffer empty. */
void buffer_release(struct buffer *buffer);
