#include "base/json_cursor.h"

#include "base/text.h"

enum { EXCERPT = 16 };

struct json_cursor cursor_over(const char *text, size_t size)
{
    return (struct json_cursor){text, text + byte_order_mark(text, size), text + size};
}

int cursor_peek(struct json_cursor *cursor)
{
    cursor->at = skip_space(cursor->at, cursor->end);
    return cursor->at < cursor->end ? (unsigned char)*cursor->at : -1;
}

bool cursor_take(struct json_cursor *cursor, const char *word)
{
    size_t length = strlen(word);

    cursor_peek(cursor);
    if (cursor_left(cursor) < length || memcmp(cursor->at, word, length) != 0)
        return false;
    cursor->at += length;
    return true;
}

int cursor_excerpt(const struct json_cursor *cursor)
{
    size_t length = 1, most = min_size(EXCERPT, cursor_left(cursor));

    while (length < most && !strchr(",]}: \t\r\n", cursor->at[length]))
        length++;
    return (int)length;
}

enum status cursor_expected(struct json_cursor *cursor, const char *what, struct error *err)
{
    if (cursor_peek(cursor) < 0)
        return fail(err, ERR_INVALID, "malformed JSON: expected %s, but the text ends", what);
    if (!*cursor->at)
        return fail(err, ERR_INVALID,
                    "malformed JSON at byte %td: expected %s, but found a zero byte",
                    cursor->at - cursor->start, what);
    return fail(err, ERR_INVALID, "malformed JSON at byte %td: expected %s, but found '%.*s'",
                cursor->at - cursor->start, what, cursor_excerpt(cursor), cursor->at);
}

enum status cursor_end(struct json_cursor *cursor, const char *what, struct error *err)
{
    return cursor_peek(cursor) < 0 ? OK : cursor_expected(cursor, what, err);
}

enum status cursor_value(struct json_cursor *cursor, size_t limit, json_t **value,
                         struct error *err)
{
    json_error_t problem;

    cursor_peek(cursor);
    ptrdiff_t place = cursor->at - cursor->start;
    *value = json_loadb(cursor->at, min_size(limit, cursor_left(cursor)),
                        JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &problem);
    if (*value) {
        cursor->at += problem.position;
        return OK;
    }
    if ((size_t)problem.position >= limit)
        return fail(err, ERR_INVALID, "the JSON value at byte %td is longer than %zu bytes", place,
                    limit);
    return fail(err, ERR_INVALID, "malformed JSON at byte %td: %s", place + problem.position,
                problem.text);
}

enum status cursor_skip(struct json_cursor *cursor, size_t limit, struct error *err)
{
    json_auto_t *value = NULL;

    return cursor_value(cursor, limit, &value, err);
}

enum status cursor_string(struct json_cursor *cursor, const char *what, char text[MAX_KEY],
                          struct error *err)
{
    if (cursor_peek(cursor) != '"')
        return cursor_expected(cursor, what, err);

    /* Plain ASCII stands for itself, and a model's files have 200,000 such names. */
    const char *first = cursor->at + 1, *at = first;
    const char *end = cursor->at + min_size(MAX_KEY, cursor_left(cursor));
    while (at < end && (signed char)*at >= ' ' && *at != '"' && *at != '\\')
        at++;
    if (at < end && *at == '"') {
        *(char *)mempcpy(text, first, (size_t)(at - first)) = '\0';
        cursor->at = at + 1;
        return OK;
    }
    json_auto_t *string = NULL;
    TRY(cursor_value(cursor, MAX_KEY, &string, err));
    memcpy(text, json_string_value(string), json_string_length(string) + 1);
    return OK;
}

enum status cursor_object(struct json_cursor *cursor, member_reader *read_member, void *context,
                          struct error *err)
{
    if (!cursor_take(cursor, "{"))
        return cursor_expected(cursor, "an object", err);
    if (cursor_take(cursor, "}"))
        return OK;
    do {
        char key[MAX_KEY];

        TRY(cursor_string(cursor, "a key in double quotes", key, err));
        if (!cursor_take(cursor, ":"))
            return cursor_expected(cursor, "a colon", err);
        TRY(read_member(context, key, cursor, err));
    } while (cursor_take(cursor, ","));
    return cursor_take(cursor, "}") ? OK : cursor_expected(cursor, "a comma or a }", err);
}
