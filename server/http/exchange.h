/* exchange.h - libmicrohttpd's callbacks, which lead a call from its first line to its reply's end,
 * each step under a deadline. The context of each is a struct exchanges. */
#pragma once

#include <microhttpd.h>

#include "server/http/service.h"
#include "server/http/watchdog.h"

struct exchanges {
    struct service *service;
    struct watchdog *watchdog;
    struct MHD_Response *out_of_memory; /* made beforehand */
};

void on_connection(void *context, struct MHD_Connection *connection, void **state,
                   enum MHD_ConnectionNotificationCode event);

void *on_first_line(void *context, const char *target, struct MHD_Connection *connection);

/* Runs for the headers, for each piece of the body, at its end, and after each resumption. */
enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *path,
                           const char *method, const char *version, const char *bytes, size_t *size,
                           void **state);

void on_request_end(void *context, struct MHD_Connection *connection, void **state,
                    enum MHD_RequestTerminationCode how);
