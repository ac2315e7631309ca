/* openapi.c - /openapi.json: the file of that name, with the served model's figures filled in. */
#include "base/embed.h"
#include "base/json.h"
#include "base/version.h"
#include "server/routes/routes.h"

EMBED(openapi_text, "server/openapi.json");

/* The names that ?activation takes in any of the model's layers. */
static json_t *list_activations(const struct moed_model_info *model)
{
    json_t *names = json_array();
    bool has_layer[2] = {false, false}; /* an ungated one, and a gated one */

    for (size_t i = 0; i < model->layer_count; i++)
        has_layer[model->layers[i].gated] = true;
    for (int gated = 0; gated < 2; gated++)
        for (int function = 0; has_layer[gated] && function < MOED_FUNCTION_COUNT; function++)
            names = json_with(names, json_string(moed_activation_name(function, gated)));
    return names;
}

/* The parts of the document that depend on what is served, to be merged into the rest: moed's
 * version, the layers' indexes, the activations, and the bounds on a token's width, top_k and an
 * expert's index. */
static json_t *describe_figures(const struct service *service)
{
    const struct moed_model_info *model = service->model;
    json_t *indexes = json_array();
    size_t top_k = 1, experts = 1, narrowest = SIZE_MAX, widest = 0;

    for (const struct moed_layer_info *l = model->layers; l < model->layers + model->layer_count;
         l++) {
        indexes = json_with(indexes, json_integer(l->index));
        top_k = max_size(top_k, l->max_top_k);
        experts = max_size(experts, l->experts);
        narrowest = min_size(narrowest, l->d_model);
        widest = max_size(widest, l->d_model);
    }
    // clang-format off
    return json_pack("{s{ss} s{s{s{so} s{so} s{si si} s{si} s{si}}}}",
        "info", "version", MOED_VERSION,
        "components", "schemas",
            "LayerIndex", "enum", indexes,
            "Activation", "enum", list_activations(model),
            "Token", "minItems", (int)narrowest, "maxItems", (int)widest,
            "TopK", "maximum", (int)top_k,
            "Expert", "maximum", (int)experts - 1);
    // clang-format on
}

/* Removes from a request's schema the keys that no router of the model reads. */
static void drop_unread_inputs(json_t *schema, const struct moed_model_info *model)
{
    json_t *keys = json_object_get(schema, "properties");
    bool reads_ids = false, reads_router_tokens = false;

    for (size_t i = 0; i < model->layer_count; i++) {
        reads_ids |= model->layers[i].vocab_size != 0;
        reads_router_tokens |= model->layers[i].needs_router_x;
    }
    if (!reads_ids)
        json_object_del(keys, "token_ids");
    if (!reads_router_tokens)
        json_object_del(keys, "router_tokens");
}

/* Replies with the OpenAPI document, fitted to this server: with the model's figures, without the
 * inputs that no router reads, and without "security" if no key is required. */
enum status handle_openapi(struct call *call, struct error *err)
{
    json_t *document = json_loads(openapi_text, 0, NULL);
    json_t *figures = describe_figures(call->service);

    if (!call->service->access.keys)
        json_object_del(document, "security");
    json_t *schemas = json_object_get(json_object_get(document, "components"), "schemas");
    drop_unread_inputs(json_object_get(schemas, "Request"), call->service->model);
    if (json_object_update_recursive(document, figures) != 0) {
        json_decref(document);
        document = NULL;
    }
    json_decref(figures);
    return reply_json(&call->reply, call->service->budget, document, err);
}
