/* api_key.h - reads the key that the daemon requires, and that its clients send. */
#pragma once

#include "base/error.h"

enum { MAX_KEY_BYTES = 4096 };

struct api_key {
    char text[MAX_KEY_BYTES + 1]; /* terminated */
    size_t length;                /* 0 if there is no key */
};

/* Takes the key from the file at path, or else from text, which is MOED_API_KEY's value. Either or
 * both may be NULL. White space around the key is dropped. */
MUST_CHECK enum status api_key_read(struct api_key *key, const char *text, const char *path,
                                    struct error *err);
