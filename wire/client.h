/* client.h - a libcurl handle that is set up to reach a daemon, and the last reply that it
 * received.
 *
 *     client_open -> client_prepare -> client_perform -> client->reply     and again from prepare
 *
 * The connection stays open between requests. A client serves one thread at a time, and never logs.
 */
#pragma once

#include <curl/curl.h>

#include "base/error.h"

/* Where a daemon is, and how to call it. Only url or unix_path is required. */
struct endpoint {
    const char *url;       /* such as "https://host:8080", "host:8080" or "unix:/run/moed.sock" */
    const char *unix_path; /* a Unix socket to connect to, in place of the URL's host */
    const char *ca_file;   /* PEM certificates to trust for HTTPS, in place of the system's */
    const char *api_key;
    double timeout; /* seconds for a whole request; 0 means no limit */
};

/* The same endpoint with an HTTP URL: a "unix:" URL becomes unix_path, and a missing URL becomes
 * http://localhost. The result points into the same strings. client_open does this itself. */
struct endpoint endpoint_resolve(struct endpoint endpoint);

struct http_client {
    CURL *curl;
    struct endpoint endpoint;

    /* The last transfer. */
    CURLcode code;
    long http_status;            /* 0 if no whole reply came */
    char *reply;                 /* the body, aligned as by malloc, and followed by a NUL */
    size_t reply_bytes;          /* if 0, reply may be NULL */
    double queue_ms, compute_ms; /* from the reply's Server-Timing header */

    size_t reply_room;
    char problem[CURL_ERROR_SIZE];
};

/* Makes a libcurl handle with the endpoint's socket, certificates, key and timeout, which uses no
 * proxy. It connects to nothing yet. The endpoint's strings must outlast the client. libcurl keeps
 * the address of *client, so it must not be moved or copied afterwards. */
MUST_CHECK enum status client_open(struct http_client *client, const struct endpoint *endpoint,
                                   struct error *err);

/* Closes the connection and frees the reply. It also takes a client that is all zeros, or that
 * failed to open. */
void client_close(struct http_client *client);

/* Sets up the next request: a POST of body, or a GET if body is NULL. path begins with a slash, and
 * may have a query. headers may be NULL; list "Expect:" there, or libcurl spends a round trip
 * before each large body. The headers and the body must last until the transfer ends. */
MUST_CHECK enum status client_prepare(struct http_client *client, const char *path,
                                      struct curl_slist *headers, const void *body,
                                      size_t body_bytes, struct error *err);

/* Sends the prepared request, waits for its reply, and returns what client_outcome says of it. It
 * may be called again, to repeat the request. */
MUST_CHECK enum status client_perform(struct http_client *client, struct error *err);

/* Turns a finished transfer, which libcurl ended with code, into a status and a message, and
 * records code and the HTTP status in the client. Only a caller that drives the transfer itself,
 * through libcurl's multi interface, needs to call this.
 *
 *   200  OK               any other status below 500              ERR_INVALID
 *   404  ERR_NOT_FOUND    any other 5xx, or no whole reply came   ERR_SYSTEM
 *   503  ERR_BUSY
 */
MUST_CHECK enum status client_outcome(struct http_client *client, CURLcode code, struct error *err);
