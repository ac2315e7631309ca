/* loop.h - the HTTP threads. Each runs one loop, with an instance of libmicrohttpd and connections
 * of its own. Whichever thread accepts a connection gives it to the loop that has the fewest. */
#pragma once

#include "server/http/exchange.h"

struct loops;

/* Starts count threads, which answer calls with what `shared` points to. They accept on the
 * non-blocking socket `listener` until it is shut down. While max_connections are open, new clients
 * wait in the kernel's backlog. Call loops_stop afterwards, whatever the result. */
MUST_CHECK enum status loops_start(const struct exchanges *shared, int listener, size_t count,
                                   size_t max_connections, struct loops **loops, struct error *err);

/* Ends the threads, closes their connections, and frees all, which may be NULL. Sockets that
 * never sent a byte are left for watchdog_stop to close. */
void loops_stop(struct loops *all);
