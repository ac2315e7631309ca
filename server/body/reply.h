/* reply.h - what goes back to a client. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "server/work/budget.h"
#include "wire/writer.h"

enum { MAX_REPLY_HEADERS = 6 };

struct reply {
    const char *type;  /* the media type */
    const char *bytes; /* point into buffer, or to memory that outlasts the call */
    size_t size;
    struct buffer buffer;

    size_t header_count;
    struct {
        const char *name;
        char value[256];
    } headers[MAX_REPLY_HEADERS];
};

/* Adds a header, whose value is formatted, cut to 255 bytes and made printable. name is
 * borrowed. */
PRINTF(3, 4) void reply_header(struct reply *reply, const char *name, const char *format, ...);

/* Makes borrowed bytes the reply's body. Returns OK, so that a handler can end with this call. */
enum status reply_static(struct reply *reply, const char *type, const char *bytes, size_t size);

/* Makes borrowed JSON text, which ends with a NUL, the reply's body. Returns OK. */
enum status reply_static_json(struct reply *reply, const char *text);

typedef void reply_writer(FILE *out, const void *context);

/* Calls write with a stream, and makes a copy of what it printed, taken from the budget, the
 * reply's body. write need not check for errors. */
MUST_CHECK enum status reply_write(struct reply *reply, struct budget *budget, const char *type,
                                   reply_writer *write, const void *context, struct error *err);

/* Makes json the reply's body, as one compact line in memory from the budget. It releases json,
 * whatever the result. If json is NULL, as jansson returns when memory runs out, it fails with
 * ERR_MEMORY. */
MUST_CHECK enum status reply_json(struct reply *reply, struct budget *budget, json_t *json,
                                  struct error *err);
