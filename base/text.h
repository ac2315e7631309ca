/* text.h - small helpers for strings, and for printing sizes and ranges. */
#pragma once

#include <stdbool.h>
#include <string.h>

static inline bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static inline bool ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && strcmp(text + length - tail, suffix) == 0;
}

/* Whether word is in a list of words that are separated by single spaces. */
bool is_among(const char *word, const char *words);
/* The rest of such a list after its first word, or NULL if that was the last. */
const char *next_word(const char *words);

/* The length of the UTF-8 byte-order mark with which text begins: 3 or 0. */
static inline size_t byte_order_mark(const char *text, size_t size)
{
    return size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

/* Makes text a single line of valid UTF-8, in place: control characters, line breaks and invalid
 * bytes become '?'. */
void make_printable(char *text);

struct size_text {
    char text[16];
};

/* Formats a size, such as "512 B", "3.2 MiB" or "84.0 GiB". Use it as size_text(bytes).text. */
struct size_text size_text(size_t bytes);

struct ranges {
    char text[256];
};

/* Formats ascending indexes as --layers takes them, such as "0-15,31". A very long list ends in
 * "...". */
struct ranges layer_ranges(const unsigned *indexes, size_t count);
