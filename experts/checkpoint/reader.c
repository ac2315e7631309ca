#include "experts/checkpoint/reader.h"

#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

struct entry {
    char key[320];
    json_t *value; /* NULL if absent or null */
    bool is_null;
};

void reader_refuse(struct reader *r, const char *format, ...)
{
    struct error cause;
    va_list arguments;

    if (r->status != OK)
        return;
    va_start(arguments, format);
    vsnprintf(cause.message, sizeof cause.message, format, arguments);
    va_end(arguments);
    r->status = fail(r->err, ERR_INVALID, "%s: %s", r->path, cause.message);
}

/* Looks up only the first of the keys, with the reader's prefix before it. */
static struct entry look_up_first(const struct reader *r, const char *keys)
{
    struct entry entry;

    snprintf(entry.key, sizeof entry.key, "%s%s%.*s", r->prefix ? r->prefix : "",
             r->prefix ? "." : "", (int)strcspn(keys, " "), keys);
    json_t *value = json_object_get(r->json, entry.key);
    entry.is_null = json_is_null(value);
    entry.value = entry.is_null ? NULL : value;
    return entry;
}

/* The entry of the first key that has a value. If none has, the entry of the very first key, so
 * that a message can name it. */
static struct entry look_up(const struct reader *r, const char *keys)
{
    for (const char *key = keys; key; key = next_word(key)) {
        struct entry entry = look_up_first(r, key);
        if (entry.value)
            return entry;
    }
    return keys ? look_up_first(r, keys) : (struct entry){0};
}

json_t *reader_get(const struct reader *r, const char *keys)
{
    return look_up(r, keys).value;
}

/* The number that value is, or that it repeats for every layer if it is a list. Otherwise NaN. */
static double number_in(const json_t *value)
{
    const json_t *first = json_is_array(value) ? json_array_get(value, 0) : value;

    for (size_t i = 1; i < json_array_size(value); i++)
        if (!json_equal(json_array_get(value, i), first))
            return NAN;
    return json_is_number(first) ? json_number_value(first) : NAN;
}

/* Reads an entry's value, or fallback if it has none, as a whole number from least to most.
 * Anything else is refused, and gives least. */
static unsigned count_in(struct reader *r, struct entry entry, double fallback, unsigned least,
                         unsigned most)
{
    double count = entry.value ? number_in(entry.value) : fallback;

    if (count >= least && count <= most && count == floor(count))
        return (unsigned)count;
    if (!entry.value)
        reader_refuse(r, "%s is missing", entry.key);
    else if (isnan(count))
        reader_refuse(r, "%s must be one number", entry.key);
    else
        reader_refuse(r, "%s is %.15g; it must be a whole number from %u to %u", entry.key, count,
                      least, most);
    return least;
}

unsigned reader_count(struct reader *r, struct setting setting, unsigned least, unsigned most)
{
    return count_in(r, look_up(r, setting.keys), setting.fallback, least, most);
}

unsigned reader_layer_count(struct reader *r, struct setting setting, unsigned layer,
                            unsigned least, unsigned most)
{
    struct entry entry = look_up(r, setting.keys);

    if (json_is_array(entry.value)) {
        size_t used = strlen(entry.key);
        snprintf(entry.key + used, sizeof entry.key - used, "[%u]", layer);
        entry.value = json_array_get(entry.value, layer);
        setting.fallback = NAN;
    }
    return count_in(r, entry, setting.fallback, least, most);
}

unsigned reader_largest_count(struct reader *r, struct setting setting, unsigned least,
                              unsigned most)
{
    struct entry entry = look_up(r, setting.keys);
    const json_t *list = entry.value;

    for (size_t i = 0; i < json_array_size(list); i++)
        if (i == 0 || json_number_value(json_array_get(list, i)) > json_number_value(entry.value))
            entry.value = json_array_get(list, i);
    return count_in(r, entry, setting.fallback, least, most);
}

float reader_real(struct reader *r, struct setting setting)
{
    struct entry entry = look_up(r, setting.keys);
    double real = entry.value ? number_in(entry.value) : setting.fallback;

    if (fabs(real) <= FLT_MAX)
        return (float)real;
    reader_refuse(r, "%s must be one finite number", entry.key);
    return 0;
}

float reader_layer_real(struct reader *r, struct setting setting, unsigned layer)
{
    struct entry entry = look_up(r, setting.keys);

    if (!json_is_array(entry.value))
        return reader_real(r, setting);
    const json_t *item = json_array_get(entry.value, layer);
    if (json_is_number(item) && fabs(json_number_value(item)) <= FLT_MAX)
        return (float)json_number_value(item);
    reader_refuse(r, "%s must have a finite number for each layer, and has none for layer %u",
                  entry.key, layer);
    return 0;
}

bool reader_flag(struct reader *r, struct setting setting)
{
    struct entry entry = look_up(r, setting.keys);

    if (!entry.value)
        return !entry.is_null && setting.fallback != 0;
    if (!json_is_boolean(entry.value) && !json_is_number(entry.value))
        reader_refuse(r, "%s must be true or false", entry.key);
    return json_is_true(entry.value) || json_number_value(entry.value) != 0;
}

const char *reader_text(struct reader *r, const char *keys, const char *fallback)
{
    struct entry entry = look_up(r, keys);

    if (entry.value && !json_is_string(entry.value))
        reader_refuse(r, "%s must be a string", entry.key);
    return json_is_string(entry.value) ? json_string_value(entry.value) : fallback;
}
