/* access.h - who may call: the API key, and the rules that hold when there is none. */
#pragma once

#include "server/http/listener.h"

enum { MAX_KEY_BYTES = 4096 };

struct access {
    char key[MAX_KEY_BYTES + 1]; /* terminated */
    size_t key_length;           /* 0 if no key is required */
    bool local_origins_only;
    const char *own_host; /* --host, if Host is checked; else NULL */
};

/* Sets only the key, from whichever of the two is not NULL, if any. */
MUST_CHECK enum status access_take_key(struct access *access, const char *key, const char *key_file,
                                       struct error *err);

/* Listening beyond loopback with neither a key nor --no-auth is ERR_USAGE. */
MUST_CHECK enum status access_configure(struct access *access, const struct options *options,
                                        const struct listener *listener, struct error *err);

/* Each takes its header's value, or NULL, and refuses the caller with ERR_INVALID. */
MUST_CHECK enum status access_check_key(const struct access *access, const char *authorization,
                                        struct error *err);
MUST_CHECK enum status access_check_origin(const struct access *access, const char *origin,
                                           struct error *err);
MUST_CHECK enum status access_check_host(const struct access *access, const char *host,
                                         struct error *err);
