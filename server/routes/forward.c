#include "server/routes/forward.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/text.h"
#include "server/routes/routes.h"

/* A body up to this size takes less time to decode or encode than handing it to a worker does. */
enum { SMALL_BODY = 128 << 10 };

#define CALL_OF(pointer, member) ((struct call *)((char *)(pointer)-offsetof(struct call, member)))

/* Writes the request's results as the call's reply, with a Server-Timing header. */
static enum status encode(struct call *call, struct error *err)
{
    struct reply *reply = &call->reply;

    TRY(body_encode(call->format_out, &call->request, reply, err));
    reply_header(reply, "Server-Timing", "queue;dur=%.3f, compute;dur=%.3f",
                 call->job.queue_seconds * 1e3, call->job.compute_seconds * 1e3);
    return OK;
}

/* A worker's task: encodes the call's reply, and resumes the call so that the reply is sent. */
static void encode_on_worker(struct worker_task *task)
{
    struct call *call = CALL_OF(task, task);

    call_resume(call, encode(call, &call->error), NULL);
}

/* Sets call->error for a job that the batcher ended with this status: which token overflowed, that
 * the client left, or that the server shut down. */
static void explain_failure(struct call *call, enum status status)
{
    struct shape tokens = call->request.inputs[INPUT_TOKENS].shape;

    tokens.rank--;
    if (status == ERR_OVERFLOW)
        error_set(&call->error, "the result for tokens%s overflows f32; its values are too large",
                  shape_place(&tokens, call->job.span.overflow).text);
    else if (status == ERR_CANCELLED)
        error_set(&call->error, "the client left, so its work was dropped");
    else
        error_set(&call->error, "the server shut down before this request could run");
}

/* The batcher calls this when a call's job ends. A large reply goes to a worker to be encoded.
 * Otherwise the call resumes on its HTTP thread, to encode the reply or to send the job's error. */
static void on_job_done(struct job *job, enum status status)
{
    struct call *call = CALL_OF(job, job);

    if (status != OK)
        explain_failure(call, status);
    if (status != OK || call->reply.buffer.capacity <= SMALL_BODY) {
        call_resume(call, status, encode);
        return;
    }
    call->task.run = encode_on_worker;
    workers_submit(call->service->workers, &call->task);
}

/* Whether the client of the job's call has closed its connection. */
static bool abandoned(struct job *job)
{
    return call_abandoned(CALL_OF(job, job));
}

/* Turns the body into a validated request, frees the body, and reserves memory for the reply. */
static enum status decode(struct call *call, struct error *err)
{
    struct request *request = &call->request;

    errno = 0; /* jansson reports a failed allocation as bad syntax */
    enum status status = call->format_in->decode(call->body.bytes, call->body_size, request, err);
    if (status != OK && errno == ENOMEM)
        return out_of_memory(err);
    TRY(status);
    TRY(request_prepare(request, err));
    buffer_release(&call->body);
    return buffer_take(&call->reply.buffer, request->budget,
                       body_reply_bytes(call->format_out, request), err);
}

/* Decodes a suspended call, and queues its job. If that fails, or if there are no tokens to run, it
 * resumes the call at once. */
static void decode_and_submit(struct worker_task *task)
{
    struct call *call = CALL_OF(task, task);
    enum status status = decode(call, &call->error);
    const struct moed_span *span = &call->request.span;

    if (status == OK && span->tokens > 0) {
        call->job = (struct job){call->layer, *span, abandoned, .done = on_job_done};
        status = batcher_submit(call->service->batcher, &call->job, &call->error);
        if (status == OK)
            return;
    }
    call_resume(call, status, encode);
}

enum status forward(struct call *call, struct error *err)
{
    struct service *service = call->service;
    struct request *request = &call->request;

    /* Counted before the check, so that a drain either sees this call or is seen by it. */
    call->active = true;
    service->active_calls++;
    TRY(service_check_ready(service, err));

    request->layer = call->layer;
    request->budget = service->budget;
    request->batcher = service->batcher;
    request->workers = service->workers;
    request->max_tokens = service->limits.request_tokens;
    request->max_unmerged_pairs = limits_unmerged_pairs(&service->limits, call->layer);
    if (request->operation == MOED_PROJECT) /* its tokens may be wider than d_model */
        request->max_tokens = min_size(request->max_tokens, request->max_unmerged_pairs);
    if (request->wants_logits)
        request->max_tokens = limits_tokens_with_logits(&service->limits, call->layer);
    TRY(request_check_operation(request, err));

    call->task.run = decode_and_submit;
    call_suspend(call);
    if (call->body_size <= SMALL_BODY)
        decode_and_submit(&call->task);
    else
        workers_submit(service->workers, &call->task);
    return OK;
}

/* The routes under /v1. */

/* Makes the text of ?top_k the request's top_k input. A .npy body has no other place for it. */
static enum status read_top_k(struct request *request, const char *text, struct error *err)
{
    struct array_view *input;
    char *end;
    float top_k = strtof(text, &end), *held;

    if (end == text || *end)
        return fail(err, ERR_INVALID, "?top_k takes a number, not \"%.40s\"", text);
    TRY(request_input(request, "top_k", &input, err));
    TRY(request_hold_input(request, input, 1, &held, err));
    *held = top_k;
    return OK;
}

/* Makes the text of ?exclude, such as "3,17", the request's exclude input. */
static enum status read_exclude(struct request *request, const char *text, struct error *err)
{
    struct array_view *input;
    float *held;

    TRY(request_input(request, "exclude", &input, err));
    input->shape = (struct shape){1, {0}};
    TRY(request_hold_input(request, input, strlen(text) / 2 + 1, &held, err));
    for (const char *at = text; *at;) {
        size_t digits = strspn(at, "0123456789");
        if (!digits || (at[digits] && (at[digits] != ',' || !at[digits + 1])))
            return fail(err, ERR_INVALID, "?exclude takes a list such as 3,17, not \"%.40s\"",
                        text);
        held[input->shape.lengths[0]++] = (float)strtoul(at, NULL, 10);
        at += digits + (at[digits] == ',');
    }
    return OK;
}

/* Sets what ?exclude and ?logits ask of the router in call->request. */
static enum status read_router_query(struct call *call, struct error *err)
{
    const char *exclude = call_query(call, "exclude"), *logits = call_query(call, "logits");

    if (logits && !is_among(logits, "true false True False 1 0"))
        return fail(err, ERR_INVALID, "?logits takes true or false, not \"%.40s\"", logits);
    call->request.wants_logits = logits && is_among(logits, "true True 1");
    return exclude ? read_exclude(&call->request, exclude, err) : OK;
}

enum status forward_read_query(struct call *call, struct error *err)
{
    const char *dtype = call_query(call, "dtype"), *top_k = call_query(call, "top_k");

    if (dtype && strcasecmp(dtype, "f32") != 0)
        return fail(err, ERR_INVALID, "?dtype takes f32, not \"%.40s\"", dtype);
    call->request.f32_outputs = dtype;
    call->request.budget = call->service->budget;
    return top_k ? read_top_k(&call->request, top_k, err) : OK;
}

/* Answers /forward and /route, and the rest of /experts. Reads the query, chooses the body's and
 * the reply's formats from the body and the headers, and sends the call on with forward. */
enum status handle_forward(struct call *call, struct error *err)
{
    TRY(forward_read_query(call, err));
    TRY(read_router_query(call, err));
    call->format_in =
        body_format_of(call_header(call, "Content-Type"), call->body.bytes, call->body_size);
    bool needs_routing = call->request.operation == MOED_ROUTE || call->request.wants_logits;
    call->format_out =
        body_format_accepted(call_header(call, "Accept"), call->format_in, needs_routing);
    return forward(call, err);
}
