/* watchdog.h - deadlines for sockets.
 *
 * libmicrohttpd can only time out a connection that is silent, and a client that trickles bytes is
 * never silent. The watchdog's thread shuts down any socket that is past its deadline, and sleeps
 * when there are no sockets. Any thread may call these functions. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct watchdog;

/* Starts the thread. Every socket's descriptor must be below max_files, and at most max_lingering
 * sockets may linger at once. Returns NULL on failure. */
struct watchdog *watchdog_start(size_t max_files, size_t max_lingering);
/* Ends the thread, closes the sockets that it still watches, and frees the watchdog, which may be
 * NULL. */
void watchdog_stop(struct watchdog *watchdog);

/* Starts watching a socket, under the deadline that watchdog_set last gave it. */
void watchdog_add(struct watchdog *watchdog, int fd);

/* Replaces a socket's deadline, which is a time by clock_now, or INFINITY. */
void watchdog_set(struct watchdog *watchdog, int fd, double deadline);

/* Whether the watchdog has shut the socket down. */
bool watchdog_expired(struct watchdog *watchdog, int fd);

/* Keeps a copy of a socket open, and discards what the client sends, until the client closes it or
 * the deadline passes. Closing a socket while the client is still sending would reset the
 * connection, and the client would never see its reply. It does nothing if max_lingering sockets
 * linger already. */
void watchdog_linger(struct watchdog *watchdog, int fd, double deadline);

/* Stops watching a socket. Call this before closing it. */
void watchdog_remove(struct watchdog *watchdog, int fd);
