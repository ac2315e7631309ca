#include "server/http/exchange.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "base/clock.h"
#include "base/log.h"
#include "server/http/admission.h"
#include "server/http/connection.h"
#include "server/http/outcome.h"
#include "server/http/route.h"
#include "server/http/upload.h"

/* A refused body up to this size is read and discarded, so that its connection can stay open. */
enum { MAX_DISCARDED_BYTES = 1 << 20 };

struct exchange {
    struct call call;
    struct exchanges *all;
    size_t received; /* bytes of body, those that were discarded included */
    bool refused_early;
};

/* Has the watchdog shut a socket down in that many seconds, unless its deadline is set again. */
static void set_deadline(struct exchanges *all, int fd, unsigned seconds)
{
    watchdog_set(all->watchdog, fd, clock_now() + seconds);
}

/* Sets the deadline for an upload's next bytes. An upload may fall at most --header-seconds behind
 * the pace that would finish it in --transfer-seconds. So a stalled upload soon gives up its
 * connection and its memory. */
static void pace_upload(const struct exchange *x)
{
    const struct options *options = x->all->service->options;
    size_t declared = x->call.declared_size;
    double share = declared ? (double)x->received / (double)declared : 1;
    double seconds = options->header_seconds + share * options->transfer_seconds;

    watchdog_set(x->all->watchdog, x->call.fd,
                 x->call.started + fmin(seconds, options->transfer_seconds));
}

/* Gives the response the reply's Content-Type and other headers, and during a drain "Connection:
 * close". Returns false if a header cannot be added. */
static bool add_headers(struct MHD_Response *response, const struct call *call)
{
    const struct reply *reply = &call->reply;
    bool added = !reply->type || MHD_add_response_header(response, "Content-Type", reply->type);

    for (size_t i = 0; added && i < reply->header_count; i++)
        added = MHD_add_response_header(response, reply->headers[i].name, reply->headers[i].value);
    if (added && call->service->draining)
        added = MHD_add_response_header(response, "Connection", "close");
    return added;
}

/* Concludes the call, and queues its reply or its error, which has --transfer-seconds to leave. If
 * the response cannot be built, it queues the out-of-memory 503 instead. */
static enum MHD_Result respond(struct exchange *x)
{
    struct call *call = &x->call;

    outcome_conclude(call);
    set_deadline(x->all, x->call.fd, call->service->options->transfer_seconds);
    struct MHD_Response *response = MHD_create_response_from_buffer(
        call->reply.size, (void *)call->reply.bytes, MHD_RESPMEM_PERSISTENT);
    enum MHD_Result queued =
        response && add_headers(response, call)
            ? MHD_queue_response(call->connection, call->code, response)
            : MHD_queue_response(call->connection, HTTP_SERVICE_UNAVAILABLE, x->all->out_of_memory);
    MHD_destroy_response(response);
    return queued;
}

/* Sets the call's declared_size from Content-Length. It refuses a Transfer-Encoding that is not
 * "chunked", or that comes with a length: libmicrohttpd accepts those, but a proxy in front might
 * find the body's end elsewhere. */
static enum status read_framing(struct exchange *x, struct error *err)
{
    const char *length = call_header(&x->call, "Content-Length");
    const char *encoding = call_header(&x->call, "Transfer-Encoding");

    if (encoding && (length || strcasecmp(encoding, "chunked") != 0)) {
        x->refused_early = true;
        return fail(err, ERR_INVALID, "send either Content-Length or Transfer-Encoding: chunked");
    }
    x->call.declared_size = length ? strtoull(length, NULL, 10) : 0;
    return OK;
}

/* Admits or refuses a call by its headers, and starts the deadline for its body. libmicrohttpd can
 * send a refusal either now, which closes the connection, or after the whole body. It is sent now
 * if the body is large or badly framed, or if the client awaits "100 Continue". */
static enum MHD_Result take_headers(struct exchange *x)
{
    struct call *call = &x->call;

    call->status = read_framing(x, &call->error);
    if (call->status == OK)
        call->status = admit_call(call, &call->error);
    if (call->status != OK &&
        (call->declared_size > MAX_DISCARDED_BYTES || call_header(call, "Expect")))
        x->refused_early = true;
    if (x->refused_early)
        return respond(x);
    call->next = call->status == OK ? call->route->handle : NULL;
    pace_upload(x);
    return MHD_YES;
}

/* Appends a piece of the body to the call, and moves the upload's deadline on. Once the call has
 * been refused, its body is freed and further pieces are discarded. */
static void take_body(struct exchange *x, const char *bytes, size_t size)
{
    struct call *call = &x->call;

    if (call->status == OK)
        call->status = upload_append(call, bytes, size, &call->error);
    if (call->status != OK)
        buffer_release(&call->body);
    x->received += size;
    pace_upload(x);
}

/* Runs the call's next handler, if it has one and has not failed. Then sends the reply, unless the
 * handler suspended the call. */
static enum MHD_Result run_handler(struct exchange *x)
{
    struct call *call = &x->call;

    call->suspended = false;
    if (call->status == OK && call->next) {
        enum status status = call->next(call, &call->error);
        if (call->suspended) {
            MHD_suspend_connection(call->connection);
            return MHD_YES;
        }
        call->status = status;
    }
    return respond(x);
}

enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *path,
                           const char *method, const char *version, const char *bytes, size_t *size,
                           void **state)
{
    struct exchanges *all = context;
    struct exchange *x = *state;

    (void)version;
    if (x && *size) {
        take_body(x, bytes, *size);
        *size = 0;
        return MHD_YES;
    }
    if (x)
        return run_handler(x);

    *state = x = calloc(1, sizeof *x);
    if (!x)
        return MHD_queue_response(connection, HTTP_SERVICE_UNAVAILABLE, all->out_of_memory);
    x->all = all;
    x->call.connection = connection;
    x->call.inbox = all->inbox;
    x->call.watchdog = all->watchdog;
    x->call.fd = socket_of(connection);
    x->call.service = all->service;
    x->call.method = method;
    x->call.path = path;
    x->call.started = clock_now();
    all->service->open_calls++;
    return take_headers(x);
}

void *on_first_line(void *context, const char *target, struct MHD_Connection *connection)
{
    struct exchanges *all = context;

    (void)target;
    set_deadline(all, socket_of(connection), all->service->options->header_seconds);
    return NULL;
}

/* Logs why a request's connection was cut off, unless it was while an error reply was leaving. x is
 * NULL if the headers never arrived in full. */
static void log_lost(struct exchanges *all, int fd, const struct exchange *x)
{
    bool late = watchdog_expired(all->watchdog, fd);

    if (!x)
        log_line(LOG_WARNING, "a request's headers %s",
                 late ? "missed their deadline" : "were malformed, too long or cut off");
    else if (!x->call.code)
        outcome_log_lost(&x->call, late ? "the body missed its deadline"
                                        : "the connection broke before there was a reply");
    else if (x->call.status == OK)
        outcome_log_lost(&x->call, late ? "the reply missed its deadline"
                                        : "the connection broke during the reply");
}

/* Frees a call's body, request and reply, but not the call itself. If the call was active, it comes
 * off the service's active_calls, which a drain waits for. */
static void release_call(struct call *call)
{
    buffer_release(&call->body);
    request_release(&call->request);
    buffer_release(&call->reply.buffer);
    if (call->active)
        call->service->active_calls--;
}

void on_request_end(void *context, struct MHD_Connection *connection, void **state,
                    enum MHD_RequestTerminationCode how)
{
    struct exchanges *all = context;
    const struct options *options = all->service->options;
    struct exchange *x = *state;
    int fd = socket_of(connection);

    if (how != MHD_REQUEST_TERMINATED_COMPLETED_OK)
        log_lost(all, fd, x);
    else if (!x || x->refused_early)
        watchdog_linger(all->watchdog, fd, clock_now() + options->transfer_seconds);
    set_deadline(all, fd, options->idle_seconds);
    if (!x)
        return;
    release_call(&x->call);
    free(x);
    *state = NULL;
    all->service->open_calls--;
}

void on_connection(void *context, struct MHD_Connection *connection, void **state,
                   enum MHD_ConnectionNotificationCode event)
{
    struct exchanges *all = context;
    int fd = socket_of(connection);

    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
        watchdog_remove(all->watchdog, fd);
        handshakes_remove(state);
        return;
    }
    watchdog_add(all->watchdog, fd);
    if (all->certificate) {
        certificate_offer(all->certificate, session_of(connection));
        handshakes_add(all->handshakes, connection, state);
    }
}
