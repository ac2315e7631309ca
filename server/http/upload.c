#include "server/http/upload.h"

#include <string.h>

#include "base/text.h"
#include "server/http/route.h"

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

enum status upload_append(struct call *call, const char *bytes, size_t size, struct error *err)
{
    size_t new_size = call->body_size + size;

    if (!(call->route->flags & ROUTE_TAKES_BODY))
        return OK;
    TRY(upload_check_size(call, new_size, err));
    TRY(buffer_grow(&call->body, call->service->budget, new_size, call->declared_size, err));
    memcpy(call->body.bytes + call->body_size, bytes, size);
    call->body_size = new_size;
    return OK;
}

enum status upload_begin(struct call *call, struct error *err)
{
    return upload_append(call, "", 0, err);
}
