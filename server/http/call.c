#include "server/http/call.h"

#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "server/http/route.h"

enum { FIRST_CHUNKED_BYTES = 16 << 10 };

static enum status too_large(const struct call *call, struct error *err)
{
    size_t limit = call->service->limits.body_bytes;

    return fail(err, ERR_TOO_LARGE,
                "the body is larger than the limit of %zu bytes (%s); split it, or raise "
                "--max-body-mb",
                limit, size_text(limit).text);
}

enum status call_begin(struct call *call, size_t size, struct error *err)
{
    struct service *service = call->service;
    const char *encoding = call_header(call, "Content-Encoding");

    TRY(access_check_origin(&service->access, call_header(call, "Origin"), err));
    TRY(route_find(call, err));
    if (size > service->limits.body_bytes)
        return too_large(call, err);
    if (encoding && strcmp(encoding, "identity") != 0)
        return fail(err, ERR_ENCODING, "Content-Encoding %.40s is not supported; send it plain",
                    encoding);
    if (call->route->flags & ROUTE_NEEDS_WEIGHTS)
        TRY(service_check_ready(service, err));
    if (call->route->flags & ROUTE_TAKES_BODY)
        TRY(buffer_take(&call->body, service->budget, size, FOR_UPLOAD, err));
    return OK;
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

enum status call_append(struct call *call, const char *bytes, size_t size, struct error *err)
{
    if (!(call->route->flags & ROUTE_TAKES_BODY))
        return OK;
    if (size > call->service->limits.body_bytes - call->body_size)
        return too_large(call, err);
    if (size > call->body.capacity - call->body_size)
        TRY(grow_body(call, call->body_size + size, err));
    memcpy(call->body.bytes + call->body_size, bytes, size);
    call->body_size += size;
    return OK;
}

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

void call_log_lost(const struct call *call, const char *reason)
{
    log_call(call, LOG_WARNING, reason);
}

static unsigned code_of(enum status status)
{
    static const unsigned codes[] = {
        [OK] = 200,
        [ERR_INVALID] = 400,
        [ERR_UNAUTHORIZED] = 401,
        [ERR_FORBIDDEN] = 403,
        [ERR_NOT_FOUND] = 404,
        [ERR_METHOD] = 405,
        [ERR_TOO_LARGE] = 413,
        [ERR_ENCODING] = 415,
        [ERR_OVERFLOW] = 422,
        [ERR_MEMORY] = 503,
        [ERR_BUSY] = 503,
        [ERR_CANCELLED] = 503,
    };

    return status < COUNT_OF(codes) && codes[status] ? codes[status] : 500;
}

/* It needs no memory, since the error may be that there is none. */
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
    if (call->code == 503)
        reply_header(&call->reply, "Retry-After", "1");
    if (call->code == 401)
        reply_header(&call->reply, "WWW-Authenticate", "Bearer");
}

static void count_call(const struct call *call)
{
    struct stats *stats = call->service->stats;
    enum call_kind kind = CALL_OTHER;

    if (call->route && call->route->flags & ROUTE_TAKES_BODY)
        kind = call->request.route_only ? CALL_ROUTE : CALL_FORWARD;
    stats->responses[kind][call->code]++;
    if (kind == CALL_FORWARD && call->status == OK)
        stats_count_forward(stats, call->layer, &call->request.span, clock_now() - call->started,
                            call->job.queue_seconds);
}

/* An error is the daemon's own failure. Asking before the weights are loaded is nobody's. */
static enum log_level level_of(const struct call *call)
{
    if (call->status == OK || (call->status == ERR_BUSY && !call->service->loaded))
        return LOG_INFO;
    return call->status == ERR_MEMORY || code_of(call->status) == 500 ? LOG_ERROR : LOG_WARNING;
}

void call_conclude(struct call *call)
{
    const char *id = call_header(call, "X-Request-Id");
    enum log_level level = level_of(call);

    call->code = code_of(call->status);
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

void call_release(struct call *call)
{
    buffer_release(&call->body);
    request_release(&call->request);
    buffer_release(&call->reply.buffer);
    if (call->active)
        call->service->active_calls--;
}
