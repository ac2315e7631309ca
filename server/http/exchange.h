/* exchange.h - libmicrohttpd's callbacks, which lead a call from its first line to its reply's end,
 * each step under a deadline. The context of each is a struct exchanges. */
#pragma once

#include <microhttpd.h>

#include "server/http/certificate.h"
#include "server/http/handshakes.h"
#include "server/http/inbox.h"
#include "server/http/service.h"
#include "server/http/watchdog.h"

struct exchanges {
    struct service *service;
    struct watchdog *watchdog;
    struct certificate *certificate; /* NULL without TLS */
    /* A 503 made in advance, for when no reply can be allocated. */
    struct MHD_Response *out_of_memory;

    /* Each HTTP thread has a copy of this struct, in which these two are its own. */
    struct inbox *inbox;
    struct handshakes *handshakes;
};

/* Runs when a connection opens or closes, and starts or stops the watchdog's watch on its socket. A
 * new connection with TLS gets the latest certificate. */
void on_connection(void *context, struct MHD_Connection *connection, void **state,
                   enum MHD_ConnectionNotificationCode event);

/* Runs when a request's first line has arrived, and starts the deadline for its headers. */
void *on_first_line(void *context, const char *target, struct MHD_Connection *connection);

/* Runs several times for a request. When the headers have arrived, it makes the call in *state, and
 * admits or refuses it. Then it collects each piece of the body. At the body's end, and each time
 * that the call is resumed, it runs the next handler, and replies unless that suspends the call. */
enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *path,
                           const char *method, const char *version, const char *bytes, size_t *size,
                           void **state);

/* Runs when the reply has been sent or the connection has broken. It frees the call, and starts the
 * connection's idle deadline. A broken connection is logged, and the socket of a request that was
 * refused before its body lingers, so that the client can read the refusal. */
void on_request_end(void *context, struct MHD_Connection *connection, void **state,
                    enum MHD_RequestTerminationCode how);
