/* json_cursor.h - walks JSON text without building a tree. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/error.h"

enum { MAX_KEY = 1024 };

struct json_cursor {
    const char *start, *at, *end;
};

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

/* Skips a byte-order mark. */
struct json_cursor cursor_over(const char *text, size_t size);

/* Skips white space, and returns the next byte, or -1 at the end. */
int cursor_peek(struct json_cursor *cursor);

/* Moves past white space and then word, such as "," or "null", if that comes next. */
bool cursor_take(struct json_cursor *cursor, const char *word);

/* How much of what comes next to quote in a message. */
int cursor_excerpt(const struct json_cursor *cursor);

/* ERR_INVALID, saying what was expected and what was found where. */
MUST_CHECK enum status cursor_expected(struct json_cursor *cursor, const char *what,
                                       struct error *err);

/* OK if only white space is left, and else as cursor_expected. */
MUST_CHECK enum status cursor_end(struct json_cursor *cursor, const char *what, struct error *err);

/* Has jansson read a value of at most limit bytes, which the caller then owns. */
MUST_CHECK enum status cursor_value(struct json_cursor *cursor, size_t limit, json_t **value,
                                    struct error *err);
MUST_CHECK enum status cursor_skip(struct json_cursor *cursor, size_t limit, struct error *err);

/* Takes a string that is shorter than MAX_KEY. what is for cursor_expected, if none comes next. */
MUST_CHECK enum status cursor_string(struct json_cursor *cursor, const char *what,
                                     char text[MAX_KEY], struct error *err);

/* Reads the value of the member called key. */
typedef enum status member_reader(void *context, const char *key, struct json_cursor *cursor,
                                  struct error *err);

MUST_CHECK enum status cursor_object(struct json_cursor *cursor, member_reader *read_member,
                                     void *context, struct error *err);
