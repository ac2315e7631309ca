/* connections.h - many requests in flight on one thread, through libcurl's multi interface.
 *
 *     connection_post -> connections_wait -> connections_next_finished     and again
 */
#pragma once

#include "load/traffic.h"

/* A place for one request at a time. Its socket is opened on first use, and then stays open. */
struct connection {
    struct http_client client;
    struct message message;
    double due; /* when the request should have been sent, by clock_now */
};

struct connections {
    struct connection *list;
    size_t count, in_flight;

    CURLM *multi;
    int epoll;
    double curl_alarm; /* when libcurl next wants to be called, by clock_now */
};

/* libcurl keeps the address of *connections, so it must not be moved afterwards. Call
 * connections_close whatever the result. */
MUST_CHECK enum status connections_open(struct connections *connections, size_t count,
                                        struct error *err);
void connections_close(struct connections *connections);

/* Hands an idle connection's message to libcurl, which sends it during the next connections_wait.
 * The request's latency counts from the time due. */
MUST_CHECK enum status connection_post(struct connections *connections,
                                       struct connection *connection, const struct traffic *traffic,
                                       double due, struct error *err);

/* Sleeps until libcurl has work or the time until has come, by clock_now, and lets libcurl do that
 * work. until must be finite. Sets *quiet if there was no work. */
MUST_CHECK enum status connections_wait(struct connections *connections, double until, bool *quiet,
                                        struct error *err);

/* Returns a connection whose transfer has ended, and is idle again, or NULL if there is none.
 * libcurl's result is in its client.code. */
struct connection *connections_next_finished(struct connections *connections);
