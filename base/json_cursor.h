/* json_cursor.h - reads JSON text from front to back, without building a tree. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/error.h"

enum { MAX_KEY = 1024 };

struct json_cursor {
    const char *start, *at, *end;
};

/* The bytes that have not been read yet. */
static inline size_t cursor_left(const struct json_cursor *cursor)
{
    return (size_t)(cursor->end - cursor->at);
}

static ALWAYS_INLINE const char *skip_space(const char *at, const char *end)
{
    while (at < end && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t'))
        at++;
    return at;
}

/* A cursor at the start of text, or just after its byte-order mark. */
struct json_cursor cursor_over(const char *text, size_t size);

/* Skips white space, and returns the next byte, or -1 at the end. */
int cursor_peek(struct json_cursor *cursor);

/* Skips white space. If word, such as "," or "null", comes next, moves past it and returns true. */
bool cursor_take(struct json_cursor *cursor, const char *word);

/* How many bytes at the cursor to quote in a message: up to the next delimiter, and at most 16. */
int cursor_excerpt(const struct json_cursor *cursor);

/* Fails with ERR_INVALID, saying that `what` was expected, and what was found at which byte. */
MUST_CHECK enum status cursor_expected(struct json_cursor *cursor, const char *what,
                                       struct error *err);

/* Succeeds if only white space is left. Otherwise it fails as cursor_expected does. */
MUST_CHECK enum status cursor_end(struct json_cursor *cursor, const char *what, struct error *err);

/* Parses the next value, which may take at most limit bytes, with jansson. The caller owns the
 * value. */
MUST_CHECK enum status cursor_value(struct json_cursor *cursor, size_t limit, json_t **value,
                                    struct error *err);
/* Moves past the next value, which may take at most limit bytes. */
MUST_CHECK enum status cursor_skip(struct json_cursor *cursor, size_t limit, struct error *err);

/* Reads a string that is shorter than MAX_KEY into text. If no string comes next, the message says
 * that `what` was expected. */
MUST_CHECK enum status cursor_string(struct json_cursor *cursor, const char *what,
                                     char text[MAX_KEY], struct error *err);

/* A callback that must move the cursor past the value of the member called key. */
typedef enum status member_reader(void *context, const char *key, struct json_cursor *cursor,
                                  struct error *err);

/* Reads an object, calling read_member for each member in turn until one fails. */
MUST_CHECK enum status cursor_object(struct json_cursor *cursor, member_reader *read_member,
                                     void *context, struct error *err);
