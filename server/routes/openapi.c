/* openapi.c - /openapi.json: the file of that name, with the served model's figures filled in. */
#include "base/embed.h"
#include "base/json.h"
#include "base/version.h"
#include "server/routes/routes.h"

EMBED(openapi_text, "server/openapi.json");

static json_t *describe_figures(const struct service *service)
{
    const struct moed_model_info *model = service->model;
    json_t *indexes = json_array();
    size_t top_k = 1, experts = 1;
    int d_model = (int)model->d_model;

    for (const struct moed_layer_info *l = model->layers; l < model->layers + model->layer_count;
         l++) {
        indexes = json_with(indexes, json_integer(l->index));
        top_k = max_size(top_k, l->max_top_k);
        experts = max_size(experts, l->experts);
    }
    // clang-format off
    return json_pack("{s{ss} s{s{s{so} s{si si} s{si} s{si}}}}",
        "info", "version", MOED_VERSION,
        "components", "schemas",
            "LayerIndex", "enum", indexes,
            "Token", "minItems", d_model, "maxItems", d_model,
            "TopK", "maximum", (int)top_k,
            "Expert", "maximum", (int)experts - 1);
    // clang-format on
}

enum status handle_openapi(struct call *call, struct error *err)
{
    json_t *document = json_loads(openapi_text, 0, NULL);
    json_t *figures = describe_figures(call->service);

    if (!call->service->access.key.length)
        json_object_del(document, "security");
    if (json_object_update_recursive(document, figures) != 0) {
        json_decref(document);
        document = NULL;
    }
    json_decref(figures);
    return reply_json(&call->reply, call->service->budget, document, err);
}
