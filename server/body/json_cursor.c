#include "server/body/json_cursor.h"

#include "base/text.h"

enum { MAX_KEY = 1024, EXCERPT = 16 };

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
        return fail(err, ERR_INVALID, "malformed JSON: expected %s, but the body ends", what);
    return fail(err, ERR_INVALID, "malformed JSON at byte %td: expected %s, but found '%.*s'",
                cursor->at - cursor->start, what, cursor_excerpt(cursor), cursor->at);
}

json_t *cursor_value(struct json_cursor *cursor, size_t limit)
{
    json_error_t problem;

    cursor_peek(cursor);
    json_t *value = json_loadb(cursor->at, min_size(limit, cursor_left(cursor)),
                               JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &problem);
    if (value)
        cursor->at += problem.position;
    return value;
}

enum status cursor_object(struct json_cursor *cursor, member_reader *read_member, void *context,
                          struct error *err)
{
    if (!cursor_take(cursor, "{"))
        return cursor_expected(cursor, "an object", err);
    if (cursor_take(cursor, "}"))
        return OK;
    do {
        json_t *key = cursor_peek(cursor) == '"' ? cursor_value(cursor, MAX_KEY) : NULL;
        if (!key)
            return cursor_expected(cursor, "a key in double quotes", err);
        enum status status = cursor_take(cursor, ":")
                                 ? read_member(context, json_string_value(key), cursor, err)
                                 : cursor_expected(cursor, "a colon", err);
        json_decref(key);
        TRY(status);
    } while (cursor_take(cursor, ","));
    return cursor_take(cursor, "}") ? OK : cursor_expected(cursor, "a comma or a }", err);
}
