/* describe.c - /v1/model, /v1/layers/{n} and the health checks. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/version.h"
#include "server/http/etag.h"
#include "server/routes/routes.h"

/* Always replies {"status": "ok"}. For /readyz, a server that is not ready gives 503 before this
 * runs. */
enum status handle_health(struct call *call, struct error *err)
{
    (void)err;
    return reply_static_json(&call->reply, "{\"status\": \"ok\"}\n");
}

/* A fingerprint as a JSON string of 16 hex digits, or JSON's null if it is 0. */
static json_t *describe_fingerprint(uint64_t fingerprint)
{
    return fingerprint ? json_sprintf("%016" PRIx64, fingerprint) : json_null();
}

/* A JSON object with the fingerprints of a projection's matrix, bias and scale. */
static json_t *describe_projection(struct moed_fingerprints fingerprints)
{
    // clang-format off
    return json_pack("{so so so}",
        "matrix", describe_fingerprint(fingerprints.matrix),
        "bias", describe_fingerprint(fingerprints.bias),
        "scale", describe_fingerprint(fingerprints.scale));
    // clang-format on
}

/* A layer's description in JSON: its sizes, router input, format, fingerprints and ETag, and the
 * limits on a request to it. */
static json_t *describe_layer(const struct moed_layer_info *layer, const struct service *service)
{
    const struct limits *limits = &service->limits;

    // clang-format off
    return json_pack("{si si si si si si si si ss? sI sb ss? ss ss ss ss sI sI sI s{so so so}}",
        "index", layer->index,
        "experts", layer->experts,
        "top_k", layer->top_k,
        "max_top_k", layer->max_top_k,
        "d_model", (int)layer->d_model,
        "d_hidden", (int)layer->d_hidden,
        "shared_d_hidden", (int)layer->shared_d_hidden,
        "expert_d_model", (int)layer->expert_d_model,
        "router_input", layer->vocab_size ? "token_ids" : layer->needs_router_x ? "router_tokens" : NULL,
        "vocab_size", (json_int_t)layer->vocab_size,
        "gated", layer->gated,
        "experts_only", layer->experts_only,
        "format", layer->format,
        "weights", moed_weights_names[service->options->engine.weights],
        "fingerprint", layer->fingerprint,
        "etag", etag_of(layer).text,
        "max_body_bytes", (json_int_t)limits->body_bytes,
        "max_request_tokens", (json_int_t)limits->request_tokens,
        "max_unmerged_pairs", (json_int_t)limits_unmerged_pairs(limits, layer),
        "projections",
            moed_projection_names[MOED_GATE], describe_projection(layer->projections[MOED_GATE]),
            moed_projection_names[MOED_UP], describe_projection(layer->projections[MOED_UP]),
            moed_projection_names[MOED_DOWN], describe_projection(layer->projections[MOED_DOWN]));
    // clang-format on
}

/* Replies with the description of the path's layer, and its ETag header. */
enum status handle_layer(struct call *call, struct error *err)
{
    json_t *description = describe_layer(call->layer, call->service);

    TRY(reply_json(&call->reply, call->service->budget, description, err));
    reply_header(&call->reply, "ETag", "%s", etag_of(call->layer).text);
    return OK;
}

static json_t *describe_layers(const struct service *service)
{
    const struct moed_model_info *model = service->model;
    json_t *list = json_array();

    for (size_t i = 0; i < model->layer_count; i++)
        list = json_with(list, describe_layer(&model->layers[i], service));
    return list;
}

/* A JSON list of the indexes of all the layers that the model could serve, loaded or not. */
static json_t *list_servable(const struct moed_model_info *model)
{
    json_t *list = json_array();

    for (size_t i = 0; i < model->servable_count; i++)
        list = json_with(list, json_integer(model->servable[i]));
    return list;
}

/* A JSON list of the names of the model's kernels. */
static json_t *list_kernels(const struct moed_model_info *model)
{
    json_t *list = json_array();

    for (const char *const *kernel = model->kernels; *kernel; kernel++)
        list = json_with(list, json_string(*kernel));
    return list;
}

enum status describe_model(struct service *service, struct error *err)
{
    const struct options *options = service->options;
    const struct moed_model_info *model = service->model;

    // clang-format off
    json_auto_t *description = json_pack("{ss ss si sb sI sI sI si si ss so ss so so}",
        "name", service->name,
        "model_type", model->model_type,
        "d_model", (int)model->d_model,
        "random_weights", model->random_weights,
        "weight_bytes", (json_int_t)model->weight_bytes,
        "max_body_bytes", (json_int_t)service->limits.body_bytes,
        "max_request_tokens", (json_int_t)service->limits.request_tokens,
        "max_batch_tokens", (int)service->limits.batch_tokens,
        "threads", options->threads,
        "isa", model->isa,
        "kernels", list_kernels(model),
        "version", MOED_VERSION,
        "servable_layers", list_servable(model),
        "layers", describe_layers(service));
    // clang-format on
    char *text = json_dumps(description, JSON_COMPACT);
    bool printed = text && asprintf(&service->description, "%s\n", text) > 0;
    free(text);
    return printed ? OK : fail(err, ERR_MEMORY, "out of memory");
}

/* Replies with the model's description, which describe_model made after the load. */
enum status handle_model(struct call *call, struct error *err)
{
    (void)err;
    return reply_static_json(&call->reply, call->service->description);
}
