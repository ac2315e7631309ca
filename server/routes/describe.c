/* describe.c - /v1/model, /v1/layers/{n} and the health checks. */
#include <stdlib.h>

#include "base/json.h"
#include "base/version.h"
#include "server/http/etag.h"
#include "server/routes/routes.h"

enum status handle_health(struct call *call, struct error *err)
{
    (void)err;
    return reply_static_json(&call->reply, "{\"status\": \"ok\"}\n");
}

static json_t *describe_layer(const struct layer *layer)
{
    // clang-format off
    return json_pack("{si si si si si si ss ss ss}",
        "index", layer->index,
        "experts", layer->rule.experts,
        "top_k", layer->rule.top_k,
        "max_top_k", routing_most_experts(&layer->rule),
        "d_hidden", (int)layer->experts[0].up.matrix.rows,
        "shared_d_hidden", (int)layer->shared.up.matrix.rows,
        "format", layer->format,
        "fingerprint", layer->fingerprint,
        "etag", etag_of(layer).text);
    // clang-format on
}

enum status handle_layer(struct call *call, struct error *err)
{
    TRY(reply_json(&call->reply, call->service->budget, describe_layer(call->layer), err));
    reply_header(&call->reply, "ETag", "%s", etag_of(call->layer).text);
    return OK;
}

static json_t *describe_layers(const struct model *model)
{
    json_t *list = json_array();

    for (size_t i = 0; i < model->layer_count; i++)
        list = json_with(list, describe_layer(&model->layers[i]));
    return list;
}

static json_t *list_servable(const struct checkpoint *checkpoint)
{
    json_t *list = json_array();

    for (size_t i = 0; i < checkpoint->servable_count; i++)
        list = json_with(list, json_integer(checkpoint->servable[i]));
    return list;
}

static void note_formats(const struct expert *expert, bool used[FORMAT_COUNT])
{
    const struct matrix *matrices[] = {&expert->gate.matrix, &expert->up.matrix,
                                       &expert->down.matrix};

    for (size_t i = 0; i < COUNT_OF(matrices); i++)
        used[matrices[i]->format] |= matrices[i]->rows > 0;
}

static json_t *list_kernels(const struct model *model, const struct isa *isa)
{
    bool used[FORMAT_COUNT] = {0};
    json_t *list = json_array();

    for (const struct layer *l = model->layers; l < model->layers + model->layer_count; l++) {
        note_formats(&l->shared, used);
        for (size_t i = 0; i < l->rule.experts; i++)
            note_formats(&l->experts[i], used);
    }
    for (enum format_id format = 0; format < FORMAT_COUNT; format++)
        if (used[format])
            list = json_with(list, json_string(isa_kernel_name(isa, format)));
    return list;
}

enum status describe_model(struct service *service, struct error *err)
{
    const struct options *options = service->options;
    const struct model *model = service->model;
    const struct checkpoint *checkpoint = model->checkpoint;

    // clang-format off
    json_auto_t *description = json_pack("{ss ss si sb sI sI sI si si ss so ss so so}",
        "name", checkpoint->name,
        "model_type", checkpoint->model_type,
        "d_model", (int)checkpoint->d_model,
        "random_weights", checkpoint->random_weights,
        "weight_bytes", (json_int_t)model->layout.bytes,
        "max_body_bytes", (json_int_t)service->limits.body_bytes,
        "max_request_tokens", (json_int_t)service->limits.request_tokens,
        "max_batch_tokens", (int)service->limits.batch_tokens,
        "threads", options->threads,
        "isa", isa_name(service->isa),
        "kernels", list_kernels(model, service->isa),
        "version", MOED_VERSION,
        "servable_layers", list_servable(checkpoint),
        "layers", describe_layers(model));
    // clang-format on
    char *text = json_dumps(description, JSON_COMPACT);
    bool printed = text && asprintf(&service->description, "%s\n", text) > 0;
    free(text);
    return printed ? OK : fail(err, ERR_MEMORY, "out of memory");
}

enum status handle_model(struct call *call, struct error *err)
{
    (void)err;
    return reply_static_json(&call->reply, call->service->description);
}
