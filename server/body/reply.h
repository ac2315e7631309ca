/* reply.h - what goes back to a client. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "server/work/budget.h"
#include "wire/writer.h"

enum { MAX_REPLY_HEADERS = 6 };

struct reply {
    const char *type;  /* the media type */
    const char *bytes; /* in buffer, or else living as long as the call */
    size_t size;
    struct buffer buffer;

    size_t header_count;
    struct {
        const char *name;
        char value[256];
    } headers[MAX_REPLY_HEADERS];
};

/* name is borrowed. The value is cut to fit, and made printable. */
PRINTF(3, 4) void reply_header(struct reply *reply, const char *name, const char *format, ...);

/* The bytes are borrowed. Returns OK, so that a handler can end with it. */
enum status reply_static(struct reply *reply, const char *type, const char *bytes, size_t size);

/* The same, for JSON text that ends with a NUL. */
enum status reply_static_json(struct reply *reply, const char *text);

typedef void reply_writer(FILE *out, const void *context);

/* The reply is whatever write writes. It need not check for errors. */
MUST_CHECK enum status reply_write(struct reply *reply, struct budget *budget, const char *type,
                                   reply_writer *write, const void *context, struct error *err);

/* Takes over json. NULL, as jansson gives when memory runs out, is ERR_MEMORY. */
MUST_CHECK enum status reply_json(struct reply *reply, struct budget *budget, json_t *json,
                                  struct error *err);
