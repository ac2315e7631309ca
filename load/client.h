/* client.h - one libcurl handle set up to reach the daemon, and the last reply that it received. */
#pragma once

#include <curl/curl.h>

#include "base/error.h"
#include "load/options.h"

struct http_client {
    CURL *curl;
    const struct load_options *options;

    char *reply; /* NULL, or ends with a NUL; set reply_bytes to 0 before each transfer */
    size_t reply_bytes, reply_room;
    double queue_ms, compute_ms; /* from the reply's Server-Timing header */
    char problem[CURL_ERROR_SIZE];
};

/* libcurl keeps the address of *client, so it must not be moved or copied afterwards. */
MUST_CHECK enum status client_open(struct http_client *client, const struct load_options *options,
                                   struct error *err);
void client_close(struct http_client *client);

/* Turns a finished transfer, which libcurl ended with code, into a status and a message:
 *
 *   200  OK               any other status below 500              ERR_INVALID
 *   404  ERR_NOT_FOUND    any other 5xx, or no whole reply came   ERR_SYSTEM
 *   503  ERR_BUSY
 */
MUST_CHECK enum status client_outcome(const struct http_client *client, CURLcode code,
                                      struct error *err);
