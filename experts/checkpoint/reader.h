/* reader.h - reads typed values out of a config.json, or out of a GGUF's metadata.
 *
 * The first failure is kept in status, and later calls return harmless values, so callers check
 * only once. A null value counts as an absent key. Wherever a function takes keys, they are
 * alternatives separated by spaces, and the first key that is present is used.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/error.h"

struct reader {
    const char *path;
    json_t *json;       /* borrowed */
    const char *prefix; /* NULL, or a GGUF's architecture, which begins each key */
    enum status status;
    struct error *err;
};

/* The keys that may hold a number, and its value if none does. Without keys, it is a constant. */
struct setting {
    const char *keys;
    double fallback;
};

/* Records a failure with the path and this message, unless an earlier failure is recorded. */
PRINTF(2, 3) void reader_refuse(struct reader *r, const char *format, ...);

/* The value of the first key that is present, or NULL. */
json_t *reader_get(const struct reader *r, const char *keys);

/* Reads a whole number from least to most. If the fallback is below least, the key is required. A
 * list that repeats one number counts as that number. Anything else is refused, and gives least. */
unsigned reader_count(struct reader *r, struct setting setting, unsigned least, unsigned most);

/* Like reader_count, but if the key holds a list, this reads the list's entry for the layer. */
unsigned reader_layer_count(struct reader *r, struct setting setting, unsigned layer,
                            unsigned least, unsigned most);

/* Like reader_count, but if the key holds a list, this reads the list's largest entry. */
unsigned reader_largest_count(struct reader *r, struct setting setting, unsigned least,
                              unsigned most);

/* Reads a number that is finite as a float, or a list that repeats one. Anything else is refused,
 * and gives 0. */
float reader_real(struct reader *r, struct setting setting);

/* Like reader_real, but if the key holds a list, this reads the list's entry for the layer. */
float reader_layer_real(struct reader *r, struct setting setting, unsigned layer);

/* Reads a boolean, or a number of which only 0 is false. Here a null is not an absent key: it is
 * false, as it is to Python. */
bool reader_flag(struct reader *r, struct setting setting);

/* Reads a string, which the JSON owns. fallback if the keys are absent; any other type is
 * refused. */
const char *reader_text(struct reader *r, const char *keys, const char *fallback);
