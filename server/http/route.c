#include "server/http/route.h"

#include <string.h>

#include "base/text.h"

/* Whether a path fits a route's pattern. Sets *index to the layer's number within the path, or to
 * NULL if the pattern has no "{n}". */
static bool matches(const char *pattern, const char *path, const char **index)
{
    *index = NULL;
    while (*pattern && *pattern != '*') {
        if (starts_with(pattern, "{n}") && *path && *path != '/') {
            *index = path;
            pattern += strlen("{n}");
            path += strcspn(path, "/");
        } else if (*pattern == '[') {
            size_t length = strcspn(++pattern, "]");
            path += strncmp(path, pattern, length) == 0 ? length : 0;
            pattern += length + 1;
        } else if (*pattern++ != *path++) {
            return false;
        }
    }
    return *pattern || !*path;
}

/* Whether a route answers this method. A GET route answers HEAD too. */
static bool takes(const struct route *route, const char *method)
{
    return strcmp(route->method, strcmp(method, "HEAD") == 0 ? "GET" : method) == 0;
}

/* Checks the Host header and then the API key, and refuses the call with 403 or 401. */
static enum status check_caller(struct call *call, struct error *err)
{
    const struct access *access = &call->service->access;
    const char *host = call_header(call, "Host"), *key = call_header(call, "Authorization");

    TRY(call_refuse_as(call, HTTP_FORBIDDEN, access_check_host(access, host, err)));
    return call_refuse_as(call, HTTP_UNAUTHORIZED, access_check_key(access, key, err));
}

/* Fails with ERR_NOT_FOUND, and a message that suggests a path that exists. */
static enum status nothing_there(const struct call *call, struct error *err)
{
    unsigned layer = call->service->model->layers[0].index;

    if (starts_with(call->path, "/v2/"))
        return fail(err, ERR_NOT_FOUND, "there is nothing at %.200s; try GET /v2/models/layer-%u",
                    call->path, layer);
    return fail(err, ERR_NOT_FOUND,
                "there is nothing at %.200s; try GET /v1/model or POST /v1/layers/%u/forward",
                call->path, layer);
}

/* Refuses the call with 405 and an Allow header, unless its route answers its method. */
static enum status check_method(struct call *call, struct error *err)
{
    const struct route *route = call->route;

    if (takes(route, call->method))
        return OK;
    reply_header(&call->reply, "Allow", "%s", takes(route, "HEAD") ? "GET, HEAD" : route->method);
    error_set(err, "%.200s takes %s, not %.20s", call->path, route->method, call->method);
    return call_refuse_as(call, HTTP_METHOD_NOT_ALLOWED, ERR_INVALID);
}

/* Refuses a query parameter that the route does not take, that has no value, or that is
 * repeated. */
static enum status check_query(const struct call *call, struct error *err)
{
    const char *known = call->route->parameters, *name, *value;

    for (size_t i = 0; (name = call_nth_query(call, i, &value)); i++) {
        if (!is_among(name, known))
            return fail(err, ERR_INVALID, "unknown query parameter \"%.40s\"; this path takes%s%s",
                        name, *known ? ": " : " none", known);
        if (!value)
            return fail(err, ERR_INVALID, "?%s needs a value", name);
        if (value != call_query(call, name))
            return fail(err, ERR_INVALID, "?%s is given twice", name);
    }
    return OK;
}

enum status route_find(struct call *call, struct error *err)
{
    const struct route *route = call->service->routes;
    const char *index = NULL;

    while (route->pattern && !matches(route->pattern, call->path, &index))
        route++;
    call->route = route;
    call->request.operation = route->flags & ROUTE_RUNS_NO_EXPERTS ? MOED_ROUTE : MOED_FORWARD;
    if (route->flags & ROUTE_OPEN)
        return check_method(call, err);

    TRY(check_caller(call, err));
    if (!route->pattern)
        return nothing_there(call, err);
    TRY(check_method(call, err));
    TRY(check_query(call, err));
    return index ? service_find_layer(call->service, index, &call->layer, err) : OK;
}
