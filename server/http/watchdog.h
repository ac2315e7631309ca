/* watchdog.h - deadlines for sockets.
 *
 * libmicrohttpd only knows inactivity, which a client that trickles bytes never shows. The
 * watchdog's thread shuts down any socket that is past its deadline, and sleeps when there are no
 * sockets. Any thread may call.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct watchdog;

/* Sockets are numbered below max_files. NULL on failure. */
struct watchdog *watchdog_start(size_t max_files, size_t max_lingering);
void watchdog_stop(struct watchdog *watchdog);

/* A socket starts with no deadline. */
void watchdog_add(struct watchdog *watchdog, int fd);

/* deadline is a time by clock_now, or INFINITY. */
void watchdog_set(struct watchdog *watchdog, int fd, double deadline);

/* Whether the watchdog has shut the socket down. */
bool watchdog_expired(struct watchdog *watchdog, int fd);

/* Closing a socket on a client that is still sending resets the connection, and the client never
 * sees its reply. After this call, what it sends is discarded until it closes, or the deadline. */
void watchdog_linger(struct watchdog *watchdog, int fd, double deadline);

/* Call it before closing the socket. */
void watchdog_remove(struct watchdog *watchdog, int fd);
