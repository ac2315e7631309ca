/* client.h - one libcurl handle set up to reach the daemon, and the last reply that it received. */
#pragma once

#include <curl/curl.h>

#include "base/error.h"
#include "load/options.h"

struct client {
    CURL *curl;
    const struct load_options *options;

    char *reply; /* NULL or terminated; set reply_bytes to 0 before each transfer */
    size_t reply_bytes, reply_room;
    double queue_ms, compute_ms; /* from Server-Timing */
    char problem[CURL_ERROR_SIZE];
};

/* The client must not move afterwards. */
MUST_CHECK enum status client_open(struct client *client, const struct load_options *options,
                                   struct error *err);
void client_close(struct client *client);

/* Judges a finished transfer. 200 is OK, 404 ERR_NOT_FOUND, 503 ERR_BUSY and any other refusal of
 * the request itself ERR_INVALID. The rest, such as a 502 or a broken connection, are ERR_SYSTEM.
 */
MUST_CHECK enum status client_outcome(const struct client *client, CURLcode code,
                                      struct error *err);
