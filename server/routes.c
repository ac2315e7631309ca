#include "server/routes.h"

#include <string.h>

#include "base/text.h"

enum { COMPUTES = ROUTE_TAKES_BODY | ROUTE_NEEDS_WEIGHTS };

static const struct route routes[] = {
    {"POST", "/v1/layers/{n}/forward", COMPUTES, handle_forward},
    {"POST", "/v1/layers/{n}/route", COMPUTES, handle_route},
    {"GET", "/v1/model", ROUTE_NEEDS_WEIGHTS, handle_model},
    {"GET", "/v1/layers/{n}", ROUTE_NEEDS_WEIGHTS, handle_layer},
    {"GET", "/v1/stats", 0, handle_stats},
    {"GET", "/metrics", 0, handle_metrics},
    {"GET", "/", ROUTE_OPEN, handle_dashboard},
    {"GET", "/dashboard/*", ROUTE_OPEN, handle_dashboard},
    {"GET", "/healthz", ROUTE_OPEN, handle_health},
    {"GET", "/readyz", ROUTE_OPEN | ROUTE_NEEDS_WEIGHTS, handle_health},
    {"GET", "/openapi.json", 0, handle_openapi},

    {"POST", "/v2/models/layer-{n}[/versions/1]/infer", COMPUTES, handle_infer},
    {"GET", "/v2/models/layer-{n}[/versions/1]", 0, handle_model_metadata},
    {"GET", "/v2/models/layer-{n}[/versions/1]/config", 0, handle_model_config},
    {"GET", "/v2/models/layer-{n}[/versions/1]/ready", ROUTE_NEEDS_WEIGHTS, handle_health},
    {"POST", "/v2/repository/index", ROUTE_NEEDS_WEIGHTS, handle_repository_index},
    {"GET", "/v2", 0, handle_server_metadata},
    {"GET", "/v2/health/live", ROUTE_OPEN, handle_health},
    {"GET", "/v2/health/ready", ROUTE_OPEN | ROUTE_NEEDS_WEIGHTS, handle_health},
};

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
    const struct route *route = routes, *end = routes + COUNT_OF(routes);
    const char *index = NULL;

    while (route < end && !matches(route->pattern, call->path, &index))
        route++;
    call->route = route < end ? route : NULL;
    if (route == end || !(route->flags & ROUTE_OPEN))
        TRY(access_check_key(&call->service->access, call_header(call, "Authorization"), err));
    if (route == end && starts_with(call->path, "/v2/"))
        return fail(err, ERR_NOT_FOUND, "there is nothing at %.200s; try GET /v2/models/layer-%u",
                    call->path, call->service->model->layers[0].index);
    if (route == end)
        return fail(err, ERR_NOT_FOUND,
                    "there is nothing at %.200s; try GET /v1/model or POST /v1/layers/%u/forward",
                    call->path, call->service->model->layers[0].index);
    if (!takes(route, call->method)) {
        reply_header(&call->reply, "Allow", "%s",
                     takes(route, "HEAD") ? "GET, HEAD" : route->method);
        return fail(err, ERR_METHOD, "%.200s takes %s, not %.20s", call->path, route->method,
                    call->method);
    }
    return index ? service_find_layer(call->service, index, &call->layer, err) : OK;
}
