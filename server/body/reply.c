#include "server/body/reply.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>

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

enum status reply_copy(struct reply *reply, struct budget *budget, const char *type,
                       const char *bytes, size_t size, struct error *err)
{
    TRY(buffer_take(&reply->buffer, budget, size, FOR_WORK, err));
    return reply_static(reply, type, memcpy(reply->buffer.bytes, bytes, size), size);
}

enum status reply_json(struct reply *reply, struct budget *budget, json_t *json, struct error *err)
{
    const size_t flags = JSON_COMPACT | JSON_REAL_PRECISION(9);
    size_t size = json_dumpb(json, NULL, 0, flags);
    enum status status = buffer_take(&reply->buffer, budget, size + 1, FOR_WORK, err);
    char *bytes = reply->buffer.bytes;

    if (status == OK && (size == 0 || json_dumpb(json, bytes, size, flags) != size))
        status = fail(err, ERR_MEMORY, "out of memory; try again");
    json_decref(json);
    TRY(status);
    bytes[size] = '\n';
    return reply_static(reply, JSON_TYPE, bytes, size + 1);
}
