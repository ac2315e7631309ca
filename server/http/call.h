/* call.h - one HTTP request and its reply, as a handler sees them.
 *
 * A call belongs to one thread at a time: to its HTTP thread, or while it is suspended, to
 * whichever has its job or its task.
 */
#pragma once

#include "server/body/body.h"
#include "server/http/service.h"

struct call;

/* Runs once the body is in. It fills call->reply, which is sent with 200, or fails, and the
 * message is sent with the code that fits the status. */
typedef enum status handler(struct call *call, struct error *err);

struct call {
    struct service *service;
    const char *method, *path;
    double started; /* by clock_now, when the headers were in */

    const struct route *route;
    const struct layer *layer; /* if the path names one */
    struct buffer body;
    size_t body_size;

    /* Only for calls that compute. */
    bool active;
    const struct body_format *format_in, *format_out;
    struct request request;
    struct job job;
    struct task task;

    enum status status;
    struct error error;
    char error_body[2 * sizeof(struct error) + 16];
    struct reply reply;
    unsigned code;
};

/* In exchange.c ------------------------------------------------------------------------------ */

/* NULL if the request has none of that name. */
const char *call_header(const struct call *call, const char *name);
const char *call_query(const struct call *call, const char *name);

/* The name of the query's nth parameter, or NULL past the last. *value is NULL if it has no =. */
const char *call_nth_query(const struct call *call, size_t nth, const char **value);

/* Lets a handler return with no reply; what it returns is then ignored. Suspend first, and only
 * then hand the call to another thread. */
void call_suspend(struct call *call);

/* Hands a suspended call back, from any thread. If status is OK and then is not NULL, that runs
 * next as its handler; otherwise the reply, or call->error, is sent. */
void call_resume(struct call *call, enum status status, handler *then);

/* Whether the client of a suspended call has closed its connection. */
bool call_abandoned(const struct call *call);

/* In call.c, for exchange.c ------------------------------------------------------------------ */

/* Judges the headers: finds the route, checks access, and reserves room for a body of that
 * size. A chunked body's size is given as 0. */
MUST_CHECK enum status call_begin(struct call *call, size_t size, struct error *err);

MUST_CHECK enum status call_append(struct call *call, const char *bytes, size_t size,
                                   struct error *err);

/* Turns call->status into the code and the reply to send, and logs them. */
void call_conclude(struct call *call);

/* Logs a call that was cut off. */
void call_log_lost(const struct call *call, const char *reason);

void call_release(struct call *call);
