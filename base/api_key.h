/* api_key.h - reads the keys that the daemon requires, and that its clients send.
 *
 * A key file has one key on each line. Blank lines, lines that begin with '#', and the white space
 * around a key are ignored.
 */
#pragma once

#include "base/error.h"

enum { MAX_KEY_BYTES = 4096, MAX_KEYS = 256, MAX_KEY_FILE_BYTES = 1 << 20 };

struct api_key {
    char text[MAX_KEY_BYTES + 1]; /* followed by zeros to the end of the array */
    size_t length;                /* 0 if there is no key */
};

struct api_keys {
    struct api_key *list; /* the owner frees it */
    size_t count;
};

/* Copies the keys in the size bytes of a key file into a new list. Fails unless there are 1 to
 * MAX_KEYS, each of at most MAX_KEY_BYTES and free of control characters. path is for messages,
 * which never quote a key. */
MUST_CHECK enum status api_keys_parse(struct api_keys *keys, const char *text, size_t size,
                                      const char *path, struct error *err);

/* Takes the first key of the file at path, or else text, which is MOED_API_KEY's value, trimmed. If
 * both are NULL, it succeeds with a key of length 0. A key that is empty, is too long or has a
 * control character is ERR_USAGE. */
MUST_CHECK enum status api_key_read(struct api_key *key, const char *text, const char *path,
                                    struct error *err);
