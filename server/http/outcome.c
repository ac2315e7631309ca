#include "server/http/outcome.h"

#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "server/http/route.h"

/* Logs one line for a call, with outcome as the message. The fields are the method, path and time,
 * and the status, token count and X-Request-Id if the call has them. */
static void log_call(const struct call *call, enum log_level level, const char *outcome)
{
    const char *given_id = call_header(call, "X-Request-Id");
    char method[16], path[256], id[256];

    snprintf(method, sizeof method, "%s", call->method);
    snprintf(path, sizeof path, "%s", call->path);
    snprintf(id, sizeof id, "%s", given_id ? given_id : "");
    make_printable(method);
    make_printable(path);
    make_printable(id);

    json_t *fields = json_pack("{ss ss}", "method", method, "path", path);
    if (call->code)
        json_object_set_new(fields, "status", json_integer(call->code));
    if (call->request.span.tokens)
        json_object_set_new(fields, "tokens", json_integer((json_int_t)call->request.span.tokens));
    json_object_set_new(fields, "ms", json_real(round((clock_now() - call->started) * 1e6) / 1e3));
    if (given_id)
        json_object_set_new(fields, "request_id", json_string(id));
    log_fields(level, fields, "%s", outcome);
}

void outcome_log_lost(const struct call *call, const char *reason)
{
    log_call(call, LOG_WARNING, reason);
}

/* The HTTP status code for the call's status. For ERR_INVALID it is call->refusal, if that is
 * set. */
static enum http_code code_of(const struct call *call)
{
    switch (call->status) {
    case OK:
        return HTTP_OK;
    case ERR_INVALID:
        return call->refusal ? call->refusal : HTTP_BAD_REQUEST;
    case ERR_NOT_FOUND:
        return HTTP_NOT_FOUND;
    case ERR_TOO_LARGE:
        return HTTP_CONTENT_TOO_LARGE;
    case ERR_OVERFLOW:
        return HTTP_UNPROCESSABLE_CONTENT;
    case ERR_MEMORY:
    case ERR_BUSY:
    case ERR_CANCELLED:
        return HTTP_SERVICE_UNAVAILABLE;
    default:
        return HTTP_INTERNAL_SERVER_ERROR;
    }
}

/* Replaces the reply's body with {"error": message}, and adds Retry-After to a 503 and WWW-
 * Authenticate to a 401. It allocates nothing, since the error may be that memory ran out. */
static void reply_with_error(struct call *call)
{
    char *out = stpcpy(call->error_body, "{\"error\": \"");

    for (const char *at = call->error.message; *at; at++) {
        if (*at == '"' || *at == '\\')
            *out++ = '\\';
        *out++ = *at;
    }
    out = stpcpy(out, "\"}\n");
    buffer_release(&call->reply.buffer);
    reply_static(&call->reply, JSON_TYPE, call->error_body, (size_t)(out - call->error_body));
    if (call->code == HTTP_SERVICE_UNAVAILABLE)
        reply_header(&call->reply, "Retry-After", "1");
    if (call->code == HTTP_UNAUTHORIZED)
        reply_header(&call->reply, "WWW-Authenticate", "Bearer");
}

/* Counts the call's status code in the stats, under its kind: forward, route or other. A forward
 * call that succeeded also has its tokens, experts and times counted. */
static void count_call(const struct call *call)
{
    struct stats *stats = call->service->stats;
    enum call_kind kind = CALL_OTHER;

    if (call->route && call->route->flags & ROUTE_TAKES_BODY)
        kind = call->request.operation == MOED_ROUTE ? CALL_ROUTE : CALL_FORWARD;
    stats->responses[kind][call->code]++;
    if (kind == CALL_FORWARD && call->status == OK)
        stats_count_forward(stats, call->layer, &call->request.span, clock_now() - call->started,
                            call->job.queue_seconds);
}

/* The level at which to log a call: error for the daemon's own failures, and warning for refusals.
 * A success, or a 503 while the weights load, is only info. */
static enum log_level level_of(const struct call *call)
{
    if (call->status == OK || (call->status == ERR_BUSY && !call->service->loaded))
        return LOG_INFO;
    return call->status == ERR_MEMORY || code_of(call) == HTTP_INTERNAL_SERVER_ERROR ? LOG_ERROR
                                                                                     : LOG_WARNING;
}

void outcome_conclude(struct call *call)
{
    const char *id = call_header(call, "X-Request-Id");
    enum log_level level = level_of(call);

    call->code = code_of(call);
    count_call(call);
    if (id && *id)
        reply_header(&call->reply, "X-Request-Id", "%s", id);
    if (call->status != OK) {
        make_printable(call->error.message);
        reply_with_error(call);
    }
    if (level != LOG_INFO || call->service->options->log_requests)
        log_call(call, level, call->status == OK ? "answered" : call->error.message);
    buffer_release(&call->body); /* only the reply need wait for a slow reader */
    request_release(&call->request);
}
