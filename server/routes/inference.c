/* inference.c - the routes under /v2. */
#include "server/body/inference.h"

#include <stdlib.h>

#include "base/json.h"
#include "base/version.h"
#include "server/routes/forward.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

/* Checks the header that gives the length of the body's JSON, and notes it for the decoder. */
static enum status note_json_length(struct call *call, const char *text, struct error *err)
{
    char *end;
    unsigned long long length = strtoull(text, &end, 10);

    if (end == text || *end || length > call->body_size)
        return fail(err, ERR_INVALID, "%s is \"%.40s\", but the body has %zu bytes",
                    JSON_LENGTH_HEADER, text, call->body_size);
    call->request.notes = json_pack("{sI}", JSON_LENGTH_HEADER, (json_int_t)length);
    return call->request.notes ? OK : out_of_memory(err);
}

/* Answers an infer request: reads the query and the JSON's length, and sends the call on with
 * forward, in the inference protocol's format. */
enum status handle_infer(struct call *call, struct error *err)
{
    const char *json_length = call_header(call, JSON_LENGTH_HEADER);

    TRY(query_read_common(call, err));
    if (json_length)
        TRY(note_json_length(call, json_length, err));
    call->format_in = call->format_out = &inference_format;
    return forward(call, err);
}

/* Replies with the server's name, its version, and the protocol's extensions that it has. */
enum status handle_server_metadata(struct call *call, struct error *err)
{
    json_t *metadata = json_pack("{ss ss s[ss]}", "name", "moed", "version", MOED_VERSION,
                                 "extensions", "binary_tensor_data", "model_configuration");

    return reply_json(&call->reply, call->service->budget, metadata, err);
}

/* The layer's name as a model of the protocol, such as "layer-3", in a new JSON string. */
static json_t *model_name(const struct moed_layer_info *layer)
{
    return json_sprintf("layer-%u", layer->index);
}

/* These three only ever say yes. A server that is not ready gives 503 before any handler runs. */

/* Always replies {"live": true}. */
enum status handle_server_live(struct call *call, struct error *err)
{
    (void)err;
    return reply_static_json(&call->reply, "{\"live\": true}\n");
}

/* Always replies {"ready": true}. A server that is not ready gives 503 before this runs. */
enum status handle_server_ready(struct call *call, struct error *err)
{
    (void)err;
    return reply_static_json(&call->reply, "{\"ready\": true}\n");
}

/* Replies with the layer's model name and "ready": true. A server that is not ready gives 503
 * before this runs. */
enum status handle_model_ready(struct call *call, struct error *err)
{
    json_t *readiness = json_pack("{so sb}", "name", model_name(call->layer), "ready", true);

    return reply_json(&call->reply, call->service->budget, readiness, err);
}

/* Replies with a list that has each loaded layer as a model in the state READY. */
enum status handle_repository_index(struct call *call, struct error *err)
{
    const struct moed_model_info *model = call->service->model;
    json_t *list = json_array();

    for (size_t i = 0; i < model->layer_count; i++)
        list = json_with(list, json_pack("{so ss ss}", "name", model_name(&model->layers[i]),
                                         "version", MODEL_VERSION, "state", "READY"));
    return reply_json(&call->reply, call->service->budget, list, err);
}

/* Describes one tensor of a layer. A model's metadata and its configuration list the same tensors,
 * in different spellings. Both leave out the optional inputs, or perf_analyzer would fill them with
 * noise. */
typedef json_t *tensor_describer(const char *name, enum dtype dtype, size_t width);

/* A tensor as a model's metadata lists it: its name, its datatype, and the shape [-1, width]. */
static json_t *in_metadata(const char *name, enum dtype dtype, size_t width)
{
    return json_pack("{ss ss s[ii]}", "name", name, "datatype", datatype_names[dtype], "shape", -1,
                     (int)width);
}

/* A tensor as a model's configuration lists it: its name, a data_type such as TYPE_FP32, and the
 * dims [width]. */
static json_t *in_config(const char *name, enum dtype dtype, size_t width)
{
    return json_pack("{ss ss+ s[i]}", "name", name, "data_type", "TYPE_", datatype_names[dtype],
                     "dims", (int)width);
}

/* A JSON list of the inputs that a layer requires: tokens, and token_ids or router_tokens if its
 * router reads them. */
static json_t *list_inputs(const struct moed_layer_info *layer, tensor_describer *describe)
{
    json_t *inputs = json_pack("[o]", describe("tokens", DTYPE_F32, layer->d_model));

    if (layer->vocab_size)
        inputs = json_with(inputs, describe("token_ids", DTYPE_I32, 1));
    if (layer->needs_router_x)
        inputs = json_with(inputs, describe("router_tokens", DTYPE_F32, layer->d_model));
    return inputs;
}

/* A JSON list of a layer's three outputs: "outputs", "experts" and "weights". */
static json_t *list_outputs(const struct moed_layer_info *layer, tensor_describer *describe)
{
    return json_pack("[ooo]", describe("outputs", DTYPE_F32, layer->d_model),
                     describe("experts", DTYPE_I32, layer->top_k),
                     describe("weights", DTYPE_F32, layer->top_k));
}

/* Replies with the layer's metadata as a model: its name, version, platform, inputs and outputs. */
enum status handle_model_metadata(struct call *call, struct error *err)
{
    // clang-format off
    json_t *metadata = json_pack("{so s[s] ss so so}",
        "name", model_name(call->layer),
        "versions", MODEL_VERSION,
        "platform", "moed",
        "inputs", list_inputs(call->layer, in_metadata),
        "outputs", list_outputs(call->layer, in_metadata));
    // clang-format on
    return reply_json(&call->reply, call->service->budget, metadata, err);
}

/* Replies with the layer's configuration in Triton's form. Its max_batch_size is the most tokens in
 * a request. */
enum status handle_model_config(struct call *call, struct error *err)
{
    // clang-format off
    json_t *config = json_pack("{so ss ss sI so so s{}}",
        "name", model_name(call->layer),
        "platform", "moed",
        "backend", "moed",
        "max_batch_size", (json_int_t)call->service->limits.request_tokens,
        "input", list_inputs(call->layer, in_config),
        "output", list_outputs(call->layer, in_config),
        "dynamic_batching");
    // clang-format on
    return reply_json(&call->reply, call->service->budget, config, err);
}
