/* inbox.h - how other threads hand suspended connections back to an HTTP thread.
 *
 * Posting takes no lock, and makes a system call only if the HTTP thread is asleep. So a batch that
 * ends many calls at once wakes each HTTP thread once, and not once for each call. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

/* Its sender owns it, and must keep it until the HTTP thread has taken it. */
struct letter {
    struct MHD_Connection *connection;
    struct letter *next;
};

struct inbox {
    _Atomic(struct letter *) newest;
    atomic_bool asleep;
    int bell; /* an eventfd that is never read, so the HTTP thread must watch it with EPOLLET */
};

/* Any thread may call these two. inbox_ring wakes the HTTP thread without a letter. */
void inbox_post(struct inbox *inbox, struct letter *letter);
void inbox_ring(struct inbox *inbox);

/* The HTTP thread calls this before it sleeps, so that the next letter rings the bell. It returns
 * false if a letter is waiting already, and then the thread must not sleep. */
bool inbox_may_sleep(struct inbox *inbox);

/* The HTTP thread calls this once it is awake. It returns all the letters, oldest first. */
struct letter *inbox_take(struct inbox *inbox);
