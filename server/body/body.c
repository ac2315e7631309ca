#include "server/body/body.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "server/body/inference.h"

#define POINT_TO(name) &name##_format,
static const struct body_format *const negotiable[] = {BODY_FORMATS(POINT_TO)};

/* The format whose media type is the first word of text, or NULL. Case, leading spaces and whatever
 * follows a ; or a comma are ignored. */
static const struct body_format *format_named(const char *text)
{
    text += strspn(text, " \t");
    size_t length = strcspn(text, " \t;,");

    for (size_t i = 0; i < COUNT_OF(negotiable); i++) {
        const char *type = negotiable[i]->writer->media_type;
        if (strlen(type) == length && strncasecmp(text, type, length) == 0)
            return negotiable[i];
    }
    return NULL;
}

const struct body_format *body_format_of(const char *content_type, const char *body, size_t size)
{
    const struct body_format *format = content_type ? format_named(content_type) : NULL;

    for (size_t i = 0; i < COUNT_OF(negotiable); i++) {
        const char *magic = negotiable[i]->magic;
        if (magic && size >= strlen(magic) && memcmp(body, magic, strlen(magic)) == 0)
            return negotiable[i];
    }
    return format ? format : &json_format;
}

const struct body_format *body_format_accepted(const char *accept, const struct body_format *usual,
                                               bool needs_routing)
{
    const struct body_format *best = usual;
    double best_quality = 0;

    for (const char *end; accept && *accept; accept = *end ? end + 1 : end) {
        end = strchrnul(accept, ',');
        const struct body_format *format = format_named(accept);
        const char *q = memmem(accept, (size_t)(end - accept), "q=", 2);
        double quality = q ? strtod(q + 2, NULL) : 1;
        if (format && (quality > best_quality || (quality == best_quality && format == usual))) {
            best = format;
            best_quality = quality;
        }
    }
    return needs_routing && best->writer->one_array ? &json_format : best;
}

size_t body_reply_bytes(const struct body_format *format, const struct request *request)
{
    return format->writer ? format->writer->room(request->results, request->result_count)
                          : inference_reply_bytes(request);
}

enum status body_encode(const struct body_format *format, const struct request *request,
                        struct reply *reply, struct error *err)
{
    const struct array_writer *writer = format->writer;

    reply->type = writer ? writer->media_type : JSON_TYPE;
    reply->bytes = reply->buffer.bytes;
    enum status status =
        writer ? writer->write(request->results, request->result_count, request->workers,
                               reply->buffer.bytes, &reply->size, err)
               : inference_encode(request, reply, err);
    if (status == ERR_OVERFLOW)
        error_set(err, "%s; ask for ?dtype=f32", err->message);
    return status;
}
