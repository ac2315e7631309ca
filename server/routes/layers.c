/* layers.c - the POSTs under /v1/layers/{n}: forward, route and experts. */
#include "server/routes/forward.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

/* Answers /forward and /route, and the rest of /experts. Reads the query, chooses the body's and
 * the reply's formats from the body and the headers, and sends the call on with forward. */
enum status handle_forward(struct call *call, struct error *err)
{
    TRY(query_read_common(call, err));
    TRY(query_read_router(call, err));
    call->format_in =
        body_format_of(call_header(call, "Content-Type"), call->body.bytes, call->body_size);
    bool needs_routing = call->request.operation == MOED_ROUTE || call->request.wants_logits;
    call->format_out =
        body_format_accepted(call_header(call, "Accept"), call->format_in, needs_routing);
    return forward(call, err);
}

/* Answers /experts, which runs only the experts that its body names. */
enum status handle_experts(struct call *call, struct error *err)
{
    TRY(query_read_experts(call, err));
    return handle_forward(call, err);
}
