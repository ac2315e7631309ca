/* budget.h - the one memory budget, for bodies, decoded tensors and unsent replies.
 *
 * Memory is counted before it is allocated. Large buffers that are released are kept for reuse as
 * "spares", inside the same budget, so that a steady load causes no page faults. Any thread may
 * call.
 *
 * A buffer is granted only if it leaves its own size free, or an eighth of the budget if that is
 * less. So large requests cannot shut out small ones. An upload must leave three times as much, so
 * that uploads cannot take the memory that is needed to decode them. */
#pragma once

#include "base/error.h"

struct budget;

/* All zeros is a buffer that holds nothing. */
struct buffer {
    char *bytes; /* aligned for any type; not zeroed */
    size_t capacity;
    struct budget *budget;
    /* If an upload has borrowed a spare, the bytes of it that the upload has not reached yet. They
     * count as spare, and not as used. */
    size_t on_loan;
};

/* An idle budget always grants one request an upload of 2/8 of the budget, and other buffers that
 * add up to 5/8 of it. */
enum { BODY_EIGHTHS = 2, REQUEST_EIGHTHS = 5 };

struct budget *budget_create(size_t bytes); /* NULL on failure */
void budget_destroy(struct budget *budget);

/* The bytes that buffers hold now. */
size_t budget_used(struct budget *budget);

/* Gives an empty buffer at least size bytes. Fails with ERR_BUSY if the budget has no room for
 * them, or with ERR_MEMORY. */
MUST_CHECK enum status buffer_take(struct buffer *buffer, struct budget *budget, size_t size,
                                   struct error *err);

/* Makes room for the first size bytes of an upload, and keeps those that the buffer holds. The
 * buffer may be empty. final_size is where the upload will end, or 0 if that is unknown.
 *
 * The budget is charged for size and at most a quarter more, so an upload that stalls holds only
 * what it has sent. But it is ERR_BUSY as soon as the rest, up to final_size, would not fit.
 *
 * Any failure releases the buffer. Uploads therefore never wait for each other's memory: when they
 * do not all fit, those with the most still to come give way, until the others can finish. */
MUST_CHECK enum status buffer_grow(struct buffer *buffer, struct budget *budget, size_t size,
                                   size_t final_size, struct error *err);

/* For any allocation that fails while a request is served. */
#define out_of_memory(err) fail(err, ERR_MEMORY, "out of memory; try again")

/* Returns a buffer's memory to its budget, and leaves the buffer empty. It may be empty already. */
void buffer_release(struct buffer *buffer);
