#include "server/http/upload.h"

#include <string.h>

#include "base/text.h"
#include "server/http/route.h"

enum { FIRST_CHUNKED_BYTES = 16 << 10 };

enum status upload_check_size(const struct call *call, size_t size, struct error *err)
{
    size_t limit = call->service->limits.body_bytes;

    if (size <= limit)
        return OK;
    return fail(err, ERR_TOO_LARGE,
                "the body is larger than the limit of %zu bytes (%s); split it, or raise "
                "--max-body-mb",
                limit, size_text(limit).text);
}

enum status upload_begin(struct call *call, struct error *err)
{
    if (!(call->route->flags & ROUTE_TAKES_BODY))
        return OK;
    return buffer_take(&call->body, call->service->budget, call->declared_size, FOR_UPLOAD, err);
}

static enum status grow_body(struct call *call, size_t size, struct error *err)
{
    struct service *service = call->service;
    struct buffer larger;

    /* Halving from the limit keeps both buffers together within one and a half times it. */
    size_t capacity = service->limits.body_bytes;
    while (capacity / 2 >= max_size(size, FIRST_CHUNKED_BYTES))
        capacity /= 2;
    TRY(buffer_take(&larger, service->budget, capacity, FOR_UPLOAD, err));
    memcpy(larger.bytes, call->body.bytes, call->body_size);
    buffer_release(&call->body);
    call->body = larger;
    return OK;
}

enum status upload_append(struct call *call, const char *bytes, size_t size, struct error *err)
{
    if (!(call->route->flags & ROUTE_TAKES_BODY))
        return OK;
    TRY(upload_check_size(call, call->body_size + size, err));
    if (size > call->body.capacity - call->body_size)
        TRY(grow_body(call, call->body_size + size, err));
    memcpy(call->body.bytes + call->body_size, bytes, size);
    call->body_size += size;
    return OK;
}
