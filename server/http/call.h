/* call.h - one HTTP request and its reply, as a handler sees them.
 *
 * exchange.c leads a call through these steps. None of the files calls one that is above it, and
 * all of them use call.c.
 *
 *     exchange.c       libmicrohttpd's callbacks
 *       admission.c    judges the headers, and finds the route with route.c
 *       upload.c       collects the body
 *       routes/        the route's handler, reached through a pointer
 *       outcome.c      turns the result into a status code, counts and a line of the log
 *
 * A call belongs to one thread at a time: to its HTTP thread, or while it is suspended, to
 * whichever thread has its job or its task.
 */
#pragma once

#include "server/body/body.h"
#include "server/http/codes.h"
#include "server/http/inbox.h"
#include "server/http/service.h"
#include "server/http/watchdog.h"

struct call;

/* A route's handler runs once the body has arrived. If it returns OK, call->reply is sent with 200.
 * If it fails, the message is sent with the HTTP code that fits the status. */
typedef enum status handler(struct call *call, struct error *err);

struct call {
    struct service *service;
    const char *method, *path;
    double started; /* by clock_now, when the headers were in */

    const struct route *route;
    const struct moed_layer_info *layer; /* if the path names one */
    struct buffer body;
    size_t declared_size; /* the Content-Length; 0 for a chunked body */
    size_t body_size;     /* the bytes in body so far */

    /* Only for calls that compute. */
    bool active;
    const struct body_format *format_in, *format_out;
    struct request request;
    struct job job;
    struct worker_task task;

    enum status status;
    enum http_code refusal; /* 0, or the code that ERR_INVALID gets in place of 400 */
    struct error error;
    char error_body[2 * sizeof(struct error) + 16];
    struct reply reply;
    enum http_code code; /* 0 until there is a reply */

    /* Only for call.c and exchange.c. */
    struct MHD_Connection *connection;
    struct watchdog *watchdog;
    struct inbox *inbox; /* of its HTTP thread */
    struct letter letter;
    int fd;
    bool suspended;
    handler *next; /* runs when the body is in, or when the call is resumed; may be NULL */
};

/* The value of a header, or of a query parameter; NULL if the request has none of that name. */
const char *call_header(const struct call *call, const char *name);
const char *call_query(const struct call *call, const char *name);

/* A header may be repeated. Returns the value of its nth line, or NULL past the last line. */
const char *call_nth_header(const struct call *call, const char *name, size_t nth);

/* The name of the query's nth parameter, or NULL past the last. *value is NULL if it has no =. */
const char *call_nth_query(const struct call *call, size_t nth, const char **value);

/* Lets a handler return with no reply yet; the handler's status is then ignored. The connection has
 * no deadline meanwhile. Suspend first, and only then hand the call to another thread, which must
 * end with call_resume. */
void call_suspend(struct call *call);

/* Hands a suspended call back to its HTTP thread, with a new deadline of --transfer-seconds. Any
 * thread may call this. If status is OK and `then` is not NULL, `then` runs as the call's next
 * handler. Otherwise the reply, or call->error, is sent. */
void call_resume(struct call *call, enum status status, handler *then);

/* Whether the client of a suspended call has closed its connection. */
bool call_abandoned(const struct call *call);

/* Returns status. If that is ERR_INVALID, the reply will have the given code in place of 400. It is
 * for the refusals that only HTTP tells apart, such as a wrong key and a wrong method. */
MUST_CHECK enum status call_refuse_as(struct call *call, enum http_code code, enum status status);
