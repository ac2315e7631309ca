#include "server/http/admission.h"

#include <string.h>

#include "server/http/etag.h"
#include "server/http/route.h"
#include "server/http/upload.h"

/* Refuses any Content-Encoding but "identity", since moed decompresses nothing. */
static enum status check_encoding(const struct call *call, struct error *err)
{
    const char *encoding = call_header(call, "Content-Encoding");

    if (encoding && strcmp(encoding, "identity") != 0)
        return fail(err, ERR_INVALID, "Content-Encoding %.40s is not supported; send it plain",
                    encoding);
    return OK;
}

enum status admit_call(struct call *call, struct error *err)
{
    struct service *service = call->service;
    const char *origin = call_header(call, "Origin");

    TRY(call_refuse_as(call, HTTP_FORBIDDEN, access_check_origin(&service->access, origin, err)));
    TRY(route_find(call, err));
    TRY(upload_check_size(call, call->declared_size, err));
    TRY(call_refuse_as(call, HTTP_UNSUPPORTED_MEDIA_TYPE, check_encoding(call, err)));
    if (call->route->flags & ROUTE_NEEDS_WEIGHTS) {
        TRY(service_check_ready(service, err));
        if (call->layer)
            TRY(call_refuse_as(call, HTTP_PRECONDITION_FAILED, etag_check_if_match(call, err)));
    }
    call->request.layer = call->layer;
    call->request.budget = service->budget;
    return upload_begin(call, err);
}
