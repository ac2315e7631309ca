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

/* These check the Authorization, Origin and Host headers. Each takes its header's value, or NULL if
 * there is none, and refuses the caller with ERR_INVALID. */
MUST_CHECK enum status access_check_key(const struct access *access, const char *authorization,
                                        struct error *err);
MUST_CHECK enum status access_check_origin(const struct access *access, const char *origin,
                                           struct error *err);
MUST_CHECK enum status access_check_host(const struct access *access, const char *host,
                                         struct error *err);
