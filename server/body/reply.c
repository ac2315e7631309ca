#include "server/body/reply.h"

#include <assert.h>
#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

void reply_header(struct reply *reply, const char *name, const char *format, ...)
{
    va_list arguments;

    assert(reply->header_count < MAX_REPLY_HEADERS);
    char *value = reply->headers[reply->header_count].value;
    reply->headers[reply->header_count++].name = name;
    va_start(arguments, format);
    vsnprintf(value, sizeof reply->headers->value, format, arguments);
    va_end(arguments);
    make_printable(value);
}

enum status reply_static(struct reply *reply, const char *type, const char *bytes, size_t size)
{
    reply->type = type;
    reply->bytes = bytes;
    reply->size = size;
    return OK;
}

enum status reply_static_json(struct reply *reply, const char *text)
{
    return reply_static(reply, JSON_TYPE, text, strlen(text));
}

/* Makes a copy of the bytes, taken from the budget, the reply's body. */
static enum status reply_copy(struct reply *reply, struct budget *budget, const char *type,
                              const char *bytes, size_t size, struct error *err)
{
    TRY(buffer_take(&reply->buffer, budget, size, err));
    return reply_static(reply, type, memcpy(reply->buffer.bytes, bytes, size), size);
}

enum status reply_write(struct reply *reply, struct budget *budget, const char *type,
                        reply_writer *write, const void *context, struct error *err)
{
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);

    if (!out)
        return out_of_memory(err);
    errno = 0; /* a stream that cannot grow says so in no other way */
    write(out, context);
    enum status status = fclose(out) == 0 && errno != ENOMEM && text
                             ? reply_copy(reply, budget, type, text, size, err)
                             : out_of_memory(err);
    free(text);
    return status;
}

enum status reply_json(struct reply *reply, struct budget *budget, json_t *json, struct error *err)
{
    const size_t flags = JSON_COMPACT | JSON_REAL_PRECISION(9);
    size_t size = json_dumpb(json, NULL, 0, flags);
    enum status status = buffer_take(&reply->buffer, budget, size + 1, err);
    char *bytes = reply->buffer.bytes;

    if (status == OK && (size == 0 || json_dumpb(json, bytes, size, flags) != size))
        status = out_of_memory(err);
    json_decref(json);
    TRY(status);
    bytes[size] = '\n';
    return reply_static(reply, JSON_TYPE, bytes, size + 1);
}
