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
    const char *pattern; /* "{n}" stands for the index of a loaded layer; "*" for the rest */
    unsigned flags;
    handler *handle;
};

/* Sets call->route and call->layer, if the caller has the key that the route needs. */
MUST_CHECK enum status route_find(struct call *call, struct error *err);

/* forward.c */
handler handle_forward, handle_route;

/* describe.c */
handler handle_model, handle_layer, handle_health;

/* stats_json.c, metrics.c and dashboard.c */
handler handle_stats, handle_metrics, handle_dashboard;
