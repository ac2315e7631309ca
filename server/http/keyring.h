/* keyring.h - the API keys that the daemon accepts. They follow the key file as it changes.
 *
 * A key that is added to the file works at once, and one that is removed stops working after a
 * second. A file that has no usable keys changes nothing, so a keyring is never empty.
 */
#pragma once

#include <stdbool.h>

#include "base/error.h"

struct keyring;

/* Takes the keys from the file at path, or else the one key in text. path is borrowed. If both are
 * NULL, so is *keyring. Call keyring_destroy afterwards, whatever the result. */
MUST_CHECK enum status keyring_create(const char *text, const char *path, struct keyring **keyring,
                                      struct error *err);
void keyring_destroy(struct keyring *keyring);

/* Whether the length bytes of guess are one of the keys. It first reads the key file again if that
 * is due, and always does so before it says no. Any thread may ask. */
bool keyring_accepts(struct keyring *keyring, const char *guess, size_t length);
