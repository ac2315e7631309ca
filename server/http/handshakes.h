/* handshakes.h - suspends a TLS connection while its handshake waits for the client.
 *
 * In epoll mode, libmicrohttpd takes such a connection to be readable all the time. It would retry
 * the handshake in a busy loop for a whole round trip, or until a stalled client's deadline.
 * Each HTTP thread has its own struct handshakes, and no other thread touches it. */
#pragma once

#include <microhttpd.h>
#include <sys/queue.h>

struct handshakes {
    int epoll; /* is readable when a suspended handshake can go on */
    LIST_HEAD(, handshake) running, suspended;
};

/* Call these when a TLS connection opens and when it closes, with the same *state. */
void handshakes_add(struct handshakes *all, struct MHD_Connection *connection, void **state);
void handshakes_remove(void **state);

/* Call this after each MHD_run. It suspends the handshakes that the run left unfinished. */
void handshakes_suspend(struct handshakes *all);

/* Resumes handshakes whose sockets are ready, or all of them, as MHD_stop_daemon requires. */
void handshakes_resume_ready(struct handshakes *all);
void handshakes_resume_all(struct handshakes *all);
