/* connection.h - makes one HTTP request at a time to the daemon at MOED_URL. */
#pragma once

#include "wire/client.h"

/* It starts as zeros, and must not be moved once it is open. */
struct daemon_connection {
    struct http_client client; /* for the caller to prepare a request in, and to read its reply */
    struct http_client probe;  /* asks whether a daemon that is slow to reply is still alive */
    unsigned layer;            /* that the running request is for */
    double probe_time;         /* when to ask next */
};

/* Sets up both clients for MOED_URL, without connecting yet. The probe times out after half of
 * MOED_WAIT; the main client has no timeout, but uses probes and TCP keepalive. */
MUST_CHECK enum status connection_open(struct daemon_connection *connection, struct error *err);
void connection_close(struct daemon_connection *connection);

/* Makes the prepared request, which is about a layer. The rest of the caller's OpenMP team, of so
 * many threads, sleeps meanwhile. The reply may take any time while the daemon is alive, but one
 * that hangs is given up after about MOED_WAIT seconds. ERR_BUSY means that trying again may work.
 */
MUST_CHECK enum status connection_perform(struct daemon_connection *connection, unsigned layer,
                                          int threads, struct error *err);
