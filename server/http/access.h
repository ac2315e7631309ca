/* access.h - who may call: the API key, and the rules that hold when there is none. */
#pragma once

#include "server/http/keyring.h"
#include "server/http/listener.h"

struct access {
    struct keyring *keys; /* NULL if none is required */
    bool local_origins_only;
    const char *own_host; /* --host, if Host is checked; else NULL */
};

/* Reads the API keys, and works out which checks apply to this listener. Listening beyond loopback
 * with neither a key nor --no-auth is ERR_USAGE. Destroy access->keys afterwards, whatever the
 * result. */
MUST_CHECK enum status access_configure(struct access *access, const struct options *options,
                                        const struct listener *listener, struct error *err);

/* Checks that the Authorization header is "Bearer KEY" with one of the API keys, unless no key is
 * required. Like the two checks below, it takes the header's value, or NULL if there is none, and
 * refuses the caller with ERR_INVALID. */
MUST_CHECK enum status access_check_key(const struct access *access, const char *authorization,
                                        struct error *err);
/* On a local listener with no key, refuses an Origin that is not loopback, so that other sites'
 * pages cannot call. A request with no Origin passes. */
MUST_CHECK enum status access_check_origin(const struct access *access, const char *origin,
                                           struct error *err);
/* If access->own_host is set, refuses a Host that is any other name in the public DNS. IP
 * addresses, local names and a request with no Host pass. */
MUST_CHECK enum status access_check_host(const struct access *access, const char *host,
                                         struct error *err);
