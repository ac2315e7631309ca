/* routes.h - which handler answers which request. A route is one row of the table in routes.c. */
#pragma once

#include "server/call.h"

enum {
    ROUTE_OPEN = 1,          /* needs no API key */
    ROUTE_TAKES_BODY = 2,    /* any other route's body is discarded */
    ROUTE_NEEDS_WEIGHTS = 4, /* gets 503 while loading or draining */
};

struct route {
    const char *method;  /* GET stands for HEAD too */
    const char *pattern; /* "{n}" is a loaded layer's index, "*" the rest; "[...]" is optional */
    unsigned flags;
    handler *handle;
};

/* Sets call->route and call->layer, if the caller has the key that the route needs. */
MUST_CHECK enum status route_find(struct call *call, struct error *err);

/* forward.c */
handler handle_forward, handle_route;

/* describe.c */
handler handle_model, handle_layer, handle_health;

/* inference.c and openapi.c */
handler handle_infer, handle_model_metadata, handle_model_config, handle_repository_index,
    handle_server_metadata, handle_openapi;

/* stats_json.c, metrics.c and dashboard.c */
handler handle_stats, handle_metrics, handle_dashboard;
