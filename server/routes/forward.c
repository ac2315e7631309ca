#include "server/routes/forward.h"

#include <errno.h>
#include <math.h>

#include "server/body/prepare.h"
#include "server/body/validate.h"

/* A body up to this size takes less time to decode or encode than handing it to a worker does. */
enum { SMALL_BODY = 128 << 10 };

#define CALL_OF(pointer, member) ((struct call *)((char *)(pointer)-offsetof(struct call, member)))

/* Writes the request's results as the call's reply, with a Server-Timing header. */
static enum status encode(struct call *call, struct error *err)
{
    struct reply *reply = &call->reply;
    /* In whole microseconds, which print several times as fast as floats. */
    long queue = lround(fmax(call->job.queue_seconds, 0) * 1e6);
    long compute = lround(call->job.compute_seconds * 1e6);

    TRY(body_encode(call->format_out, &call->request, reply, err));
    reply_header(reply, "Server-Timing", "queue;dur=%ld.%03ld, compute;dur=%ld.%03ld", queue / 1000,
                 queue % 1000, compute / 1000, compute % 1000);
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
