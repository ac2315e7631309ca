#include "base/api_key.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/text.h"

/* Some bytes of a text, from start up to end. */
struct excerpt {
    const char *start, *end;
};

static bool is_line_break(char c)
{
    return c == '\n' || c == '\r';
}

/* The line without its leading spaces and tabs, and its trailing spaces, tabs and line breaks. */
static struct excerpt trimmed(struct excerpt line)
{
    while (line.start < line.end && (*line.start == ' ' || *line.start == '\t'))
        line.start++;
    while (line.start < line.end && line.end[-1] && strchr(" \t\r\n", line.end[-1]))
        line.end--;
    return line;
}

/* Moves the start of rest past its next line that holds a key, and sets *key to that key. Returns
 * false if there is no further key. Blank lines, comment lines and byte-order marks are skipped,
 * and the key is trimmed. */
static bool next_key(struct excerpt *rest, struct excerpt *key)
{
    while (rest->start < rest->end) {
        const char *end = rest->start +=
            byte_order_mark(rest->start, (size_t)(rest->end - rest->start));
        while (end < rest->end && !is_line_break(*end))
            end++;
        *key = trimmed((struct excerpt){rest->start, end});
        rest->start = end + (end < rest->end);
        if (key->start < key->end && *key->start != '#')
            return true;
    }
    return false;
}

/* Copies a line into a zeroed key. Refuses a line that is empty, is longer than MAX_KEY_BYTES or
 * has a control character. source names the file or variable, for messages. */
static enum status set_key(struct api_key *key, struct excerpt line, const char *source,
                           struct error *err)
{
    const size_t length = (size_t)(line.end - line.start);

    if (length == 0 || length > MAX_KEY_BYTES)
        return fail(err, ERR_USAGE, "%s must hold a key of 1 to %d bytes", source, MAX_KEY_BYTES);
    for (size_t i = 0; i < length; i++)
        if ((unsigned char)line.start[i] < ' ')
            return fail(err, ERR_USAGE, "%s must hold each key alone, on one line of UTF-8",
                        source);
    key->length = length;
    memcpy(key->text, line.start, length);
    return OK;
}

enum status api_keys_parse(struct api_keys *keys, const char *text, size_t size, const char *path,
                           struct error *err)
{
    const struct excerpt whole = {text, text + size};
    struct excerpt rest = whole, key;
    enum status status = OK;
    size_t count = 0;

    while (next_key(&rest, &key))
        count++;
    if (count == 0 || count > MAX_KEYS)
        return fail(err, ERR_USAGE,
                    "%s must hold a key, or up to %d with one on each line, but has %zu", path,
                    MAX_KEYS, count);

    struct api_key *list = calloc(count, sizeof *list);
    if (!list)
        return fail(err, ERR_MEMORY, "no memory to read %s", path);
    rest = whole;
    for (size_t i = 0; status == OK && next_key(&rest, &key); i++)
        status = set_key(&list[i], key, path, err);
    if (status == OK)
        *keys = (struct api_keys){list, count};
    else
        free(list);
    return status;
}

/* Copies the first key of a key file into *key. Fails if any key in the file is invalid. */
static enum status read_first_key(struct api_key *key, const char *path, struct error *err)
{
    struct api_keys keys;
    char *text;
    size_t size;

    TRY(file_read(path, MAX_KEY_FILE_BYTES, &text, &size, err));
    enum status status = api_keys_parse(&keys, text, size, path, err);
    free(text);
    TRY(status);
    *key = keys.list[0];
    free(keys.list);
    return OK;
}

enum status api_key_read(struct api_key *key, const char *text, const char *path, struct error *err)
{
    *key = (struct api_key){0};
    if (path)
        return read_first_key(key, path, err);
    if (!text)
        return OK;
    const size_t size = strlen(text);
    return set_key(key, trimmed((struct excerpt){text + byte_order_mark(text, size), text + size}),
                   "MOED_API_KEY", err);
}
