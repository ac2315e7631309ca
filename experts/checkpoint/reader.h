/* reader.h - typed values out of a config.json, or out of a GGUF's metadata.
 *
 * The first failure is kept, and later calls return harmless values, so callers check once. A null
 * is an absent key. Wherever keys are taken, they are separated by spaces and the first one that is
 * present counts.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/error.h"

struct reader {
    const char *path;
    json_t *json;       /* borrowed */
    const char *prefix; /* of every key, with a dot after it: a GGUF's architecture, or NULL */
    enum status status;
    struct error *err;
};

/* Where a number comes from. With no keys, it is fixed. */
struct setting {
    const char *keys;
    double fallback;
};

/* Fails with the path and this message, unless something already has. */
PRINTF(2, 3) void reader_refuse(struct reader *r, const char *format, ...);

json_t *reader_get(const struct reader *r, const char *keys);

/* A whole number from least to most. A fallback below least makes the key required. */
unsigned reader_count(struct reader *r, struct setting setting, unsigned least, unsigned most);

/* A number that is finite as a float. */
float reader_real(struct reader *r, struct setting setting);

/* The same, but the key may instead hold a list with a number for each layer. */
float reader_layer_real(struct reader *r, struct setting setting, unsigned layer);

/* Here a null is false, as it is to Python. */
bool reader_flag(struct reader *r, struct setting setting);
const char *reader_text(struct reader *r, const char *keys, const char *fallback);
