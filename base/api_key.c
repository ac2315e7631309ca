#include "base/api_key.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/text.h"

/* Copies text into key, without a byte-order mark or the white space around it. source names the
 * file or variable for messages, which never quote the key itself. */
static enum status set_key(struct api_key *key, const char *text, size_t size, const char *source,
                           struct error *err)
{
    size_t start = byte_order_mark(text, size);

    while (size > start && strchr(" \t\r\n", text[size - 1]))
        size--;
    start += strspn(text + start, " \t");
    if (start >= size || size - start > MAX_KEY_BYTES)
        return fail(err, ERR_USAGE, "%s must hold a key of 1 to %d bytes", source, MAX_KEY_BYTES);
    for (size_t i = start; i < size; i++)
        if ((unsigned char)text[i] < ' ')
            return fail(err, ERR_USAGE, "%s must hold the key alone, on one line of UTF-8", source);
    key->length = size - start;
    memcpy(key->text, text + start, key->length);
    return OK;
}

static enum status read_key(struct api_key *key, const char *path, struct error *err)
{
    char *text;
    size_t size;

    TRY(file_read(path, 2 * (size_t)MAX_KEY_BYTES, &text, &size, err));
    enum status status = set_key(key, text, size, path, err);
    free(text);
    return status;
}

enum status api_key_read(struct api_key *key, const char *text, const char *path, struct error *err)
{
    *key = (struct api_key){0};
    if (path)
        return read_key(key, path, err);
    return text ? set_key(key, text, strlen(text), "MOED_API_KEY", err) : OK;
}
