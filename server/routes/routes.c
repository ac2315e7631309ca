#include "server/routes/routes.h"

enum { COMPUTES = ROUTE_TAKES_BODY | ROUTE_NEEDS_WEIGHTS };

const struct route routes[] = {
    {"POST", "/v1/layers/{n}/forward", COMPUTES, handle_forward, "dtype top_k exclude logits"},
    {"POST", "/v1/layers/{n}/route", COMPUTES | ROUTE_RUNS_NO_EXPERTS, handle_forward,
     "dtype top_k exclude logits"},
    {"POST", "/v1/layers/{n}/experts", COMPUTES, handle_experts,
     "dtype activation beta limit up_offset projection"},
    {"GET", "/v1/model", ROUTE_NEEDS_WEIGHTS, handle_model, ""},
    {"GET", "/v1/layers/{n}", ROUTE_NEEDS_WEIGHTS, handle_layer, ""},
    {"GET", "/v1/stats", 0, handle_stats, ""},
    {"GET", "/metrics", 0, handle_metrics, "experts"},
    {"GET", "/", ROUTE_OPEN, handle_dashboard, ""},
    {"GET", "/dashboard/*", ROUTE_OPEN, handle_dashboard, ""},
    {"GET", "/healthz", ROUTE_OPEN, handle_health, ""},
    {"GET", "/readyz", ROUTE_OPEN | ROUTE_NEEDS_WEIGHTS, handle_health, ""},
    {"GET", "/openapi.json", 0, handle_openapi, ""},

    {"POST", "/v2/models/layer-{n}[/versions/1]/infer", COMPUTES, handle_infer, "dtype top_k"},
    {"GET", "/v2/models/layer-{n}[/versions/1]", 0, handle_model_metadata, ""},
    {"GET", "/v2/models/layer-{n}[/versions/1]/config", 0, handle_model_config, ""},
    {"GET", "/v2/models/layer-{n}[/versions/1]/ready", ROUTE_NEEDS_WEIGHTS, handle_model_ready, ""},
    {"POST", "/v2/repository/index", ROUTE_NEEDS_WEIGHTS, handle_repository_index, ""},
    {"GET", "/v2", 0, handle_server_metadata, ""},
    {"GET", "/v2/health/live", ROUTE_OPEN, handle_server_live, ""},
    {"GET", "/v2/health/ready", ROUTE_OPEN | ROUTE_NEEDS_WEIGHTS, handle_server_ready, ""},
    {0},
};
