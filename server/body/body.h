/* body.h - the formats that tensors travel in. Each is one file here. */
#pragma once

#include "server/body/reply.h"
#include "server/body/request.h"
#include "wire/writer.h"

struct body_format {
    /* NULL, or the bytes that mark a body as this format, whatever its Content-Type. */
    const char *magic;

    /* Fills in request->inputs, which may point into the body. */
    enum status (*decode)(const char *body, size_t size, struct request *request,
                          struct error *err);

    /* Writes replies, and gives the media type. It is NULL for the inference protocol, whose
     * replies depend on more than the results. */
    const struct array_writer *writer;
};

/* The formats of /v1. Each row NAME stands for the NAME_format that NAME.c defines. */
#define BODY_FORMATS(X) \
    X(json)             \
    X(safetensors)      \
    X(npy)

#define DECLARE_FORMAT(name) extern const struct body_format name##_format;
BODY_FORMATS(DECLARE_FORMAT)

/* curl's -d drops bytes from a file, and that is the usual reason for a broken binary body. */
#define BINARY_HINT "with curl, send a binary body by --data-binary, not -d"

/* The format of a request's body: by its magic number, or else by content_type, which may be NULL,
 * or else JSON. */
const struct body_format *body_format_of(const char *content_type, const char *body, size_t size);

/* The reply's format: the one that the Accept header prefers, or usual if accept is NULL or names
 * none. A reply that needs_routing, and not only outputs, gets JSON in place of a format that holds
 * one array. */
const struct body_format *body_format_accepted(const char *accept, const struct body_format *usual,
                                               bool needs_routing);

/* The most bytes that body_encode can need for a prepared request. The caller reserves them before
 * any expert runs, so that finished work is never lost for want of memory. */
size_t body_reply_bytes(const struct body_format *format, const struct request *request);

/* Writes request->results at the start of reply->buffer, and makes that the reply. It fails with
 * ERR_OVERFLOW if an output is too large for the 16-bit type that it is sent in. */
MUST_CHECK enum status body_encode(const struct body_format *format, const struct request *request,
                                   struct reply *reply, struct error *err);
