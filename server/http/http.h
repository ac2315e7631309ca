/* http.h - the HTTP server. It has 2 threads, and another for every 8 compute threads, up to 16. */
#pragma once

#include "server/http/service.h"

struct http;

/* Starts the threads that answer calls on the open listener. Call http_stop afterwards, whatever
 * the result. */
MUST_CHECK enum status http_start(struct service *service, struct listener *listener,
                                  struct http **http, struct error *err);

/* Refuses new connections. Connections that are open already are still served. */
void http_stop_accepting(struct http *http);

/* Closes the remaining connections, stops the threads and frees http. No call may be waiting for
 * the batcher or the workers. */
void http_stop(struct http *http);
