#include "server/http/route.h"

#include <string.h>

#include "base/text.h"

/* Sets *index to where the path has the pattern's "{n}", or to NULL. */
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

static bool takes(const struct route *route, const char *method)
{
    return strcmp(route->method, strcmp(method, "HEAD") == 0 ? "GET" : method) == 0;
}

enum status route_find(struct call *call, struct error *err)
{
    const struct route *route = call->service->routes;
    const char *index = NULL;

    while (route->pattern && !matches(route->pattern, call->path, &index))
        route++;
    call->route = route->pattern ? route : NULL;
    if (!call->route || !(route->flags & ROUTE_OPEN))
        TRY(access_check_key(&call->service->access, call_header(call, "Authorization"), err));
    if (!call->route && starts_with(call->path, "/v2/"))
        return fail(err, ERR_NOT_FOUND, "there is nothing at %.200s; try GET /v2/models/layer-%u",
                    call->path, call->service->model->layers[0].index);
    if (!call->route)
        return fail(err, ERR_NOT_FOUND,
                    "there is nothing at %.200s; try GET /v1/model or POST /v1/layers/%u/forward",
                    call->path, call->service->model->layers[0].index);
    call->request.route_only = route->flags & ROUTE_RUNS_NO_EXPERTS;
    if (!takes(route, call->method)) {
        reply_header(&call->reply, "Allow", "%s",
                     takes(route, "HEAD") ? "GET, HEAD" : route->method);
        return fail(err, ERR_METHOD, "%.200s takes %s, not %.20s", call->path, route->method,
                    call->method);
    }
    return index ? service_find_layer(call->service, index, &call->layer, err) : OK;
}
