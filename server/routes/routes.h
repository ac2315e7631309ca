/* routes.h - which handler answers which request. A route is one row of the table in routes.c. */
#pragma once

#include "server/http/route.h"

/* Ends with a row of zeros. */
extern const struct route routes[];

/* Sets service->description to the reply to /v1/model, for the caller to free. The model must be
 * loaded. */
MUST_CHECK enum status describe_model(struct service *service, struct error *err);

/* layers.c */
handler handle_forward, handle_experts;

/* describe.c */
handler handle_model, handle_layer, handle_health;

/* inference.c and openapi.c */
handler handle_infer, handle_model_metadata, handle_model_config, handle_repository_index,
    handle_server_metadata, handle_server_live, handle_server_ready, handle_model_ready,
    handle_openapi;

/* stats.c, metrics.c and dashboard.c */
handler handle_stats, handle_metrics, handle_dashboard;
