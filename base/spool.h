/* spool.h - output that cannot hold up its callers.
 *
 * A write to a terminal, a pipe or a socket blocks for as long as nobody reads the other end.
 * Polling first does not help, since a terminal with room for one byte counts as writable.
 * O_NONBLOCK would also change the descriptor for the shell that shares it. So a spool queues the
 * text, and a thread of its own does the writing, and the blocking. Any thread may call.
 */
#pragma once

#include <stdbool.h>

struct spool;

/* Starts a thread that writes to fd. The spool lasts until the process exits. Returns NULL on
 * failure. */
struct spool *spool_start(int fd);

/* Queues the text and a newline. Returns false, and queues nothing, if 256 KiB are queued already.
 *
 * If nothing else is waiting to be written, the call waits up to 50 ms for its own line, so that
 * normally a line is out before whatever the caller does next. While a write is stuck, no call
 * waits. */
bool spool_line(struct spool *spool, const char *text);

/* Waits until all that is queued has been written, but for at most half a second. */
void spool_flush(struct spool *spool);
