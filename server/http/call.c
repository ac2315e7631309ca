#include "server/http/call.h"

#include <math.h>
#include <microhttpd.h>
#include <poll.h>
#include <strings.h>

#include "base/clock.h"

const char *call_header(const struct call *call, const char *name)
{
    return MHD_lookup_connection_value(call->connection, MHD_HEADER_KIND, name);
}

const char *call_query(const struct call *call, const char *name)
{
    return MHD_lookup_connection_value(call->connection, MHD_GET_ARGUMENT_KIND, name);
}

/* A search among the request's headers, or among its query's parameters. */
struct pair_search {
    const char *wanted; /* the name to look for; NULL for any */
    size_t to_skip;
    const char *name, *value; /* what was found */
};

/* libmicrohttpd calls this for each header or parameter. It passes over the first to_skip pairs of
 * the wanted name, stores the next pair in the search, and stops there. */
static enum MHD_Result visit_pair(void *context, enum MHD_ValueKind kind, const char *name,
                                  const char *value)
{
    struct pair_search *search = context;

    (void)kind;
    if (!*name || (search->wanted && strcasecmp(name, search->wanted) != 0) ||
        search->to_skip-- > 0)
        return MHD_YES;
    search->name = name;
    search->value = value;
    return MHD_NO;
}

const char *call_nth_header(const struct call *call, const char *name, size_t nth)
{
    struct pair_search search = {.wanted = name, .to_skip = nth};

    MHD_get_connection_values(call->connection, MHD_HEADER_KIND, visit_pair, &search);
    return search.value;
}

const char *call_nth_query(const struct call *call, size_t nth, const char **value)
{
    struct pair_search search = {.to_skip = nth};

    MHD_get_connection_values(call->connection, MHD_GET_ARGUMENT_KIND, visit_pair, &search);
    *value = search.value;
    return search.name;
}

void call_suspend(struct call *call)
{
    watchdog_set(call->watchdog, call->fd, INFINITY);
    call->suspended = true;
}

void call_resume(struct call *call, enum status status, handler *then)
{
    call->status = status;
    call->next = then;
    watchdog_set(call->watchdog, call->fd, clock_now() + call->service->options->transfer_seconds);
    call->letter.connection = call->connection;
    inbox_post(call->inbox, &call->letter);
}

bool call_abandoned(const struct call *call)
{
    struct pollfd socket = {call->fd, POLLRDHUP, 0};

    return poll(&socket, 1, 0) == 1;
}

enum status call_refuse_as(struct call *call, enum http_code code, enum status status)
{
    if (status != OK)
        call->refusal = code;
    return status;
}
