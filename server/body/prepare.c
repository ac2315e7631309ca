#include "server/body/prepare.h"

#include <string.h>

#include "server/body/validate.h"

/* Gives an input's values as row-major f32, which the request owns. An input that still points into
 * the body is converted first, and is refused if a value is not finite. */
static enum status floats_of(struct request *request, enum input which, float **values,
                             struct error *err)
{
    const struct array_view sent = request->inputs[which];

    *values = (float *)request->held[which].bytes;
    if (*values)
        return OK;
    TRY(request_hold_input(request, &request->inputs[which], shape_values(&sent.shape), values,
                           err));
    return view_to_f32(&sent, *values, request->workers, err);
}

/* Copies the experts input to span.experts. Each must be an expert of the layer, and only a
 * projection lets a token name one twice. */
static enum status read_experts(struct request *request, struct error *err)
{
    const struct array_view *given = &request->inputs[INPUT_EXPERTS];
    const struct moed_layer_info *layer = request->layer;
    const struct moed_span *span = &request->span;
    uint32_t last_token[MOED_MAX_EXPERTS]; /* 1 + the last token that named each expert */

    memset(last_token, 0, layer->experts * sizeof *last_token);
    for (size_t i = 0; i < span->tokens * span->top_k; i++) {
        double value = view_value(given, i);
        if (!is_whole(value, 0, layer->experts - 1))
            return fail(err, ERR_INVALID, "experts%s is %.9g; layer %u has experts 0 to %u",
                        shape_place(&given->shape, i).text, value, layer->index,
                        layer->experts - 1);

        int32_t expert = span->experts[i] = (int32_t)value;
        uint32_t token = (uint32_t)(i / span->top_k + 1);
        if (last_token[expert] == token && request->operation != MOED_PROJECT)
            return fail(err, ERR_INVALID, "experts%s repeats expert %d",
                        shape_place(&given->shape, i).text, expert);
        last_token[expert] = token;
    }
    return OK;
}

/* Turns the exclude input, a list of experts' indexes, into span.excluded, a flag for each expert.
 * Fails on an expert that the layer lacks, or if a token could be left with fewer than top_k. */
static enum status read_excluded(struct request *request, struct error *err)
{
    const struct array_view *given = &request->inputs[INPUT_EXCLUDE];
    const struct moed_layer_info *layer = request->layer;

    if (given->shape.rank > 1)
        return fail(err, ERR_INVALID, "exclude has shape [%s], but is one list for all the tokens",
                    shape_text(&given->shape).text);
    TRY(buffer_take(&request->excluded, request->budget, layer->experts * sizeof(bool), err));
    bool *excluded = memset(request->excluded.bytes, 0, layer->experts * sizeof *excluded);
    for (size_t i = 0; i < shape_values(&given->shape); i++) {
        double value = view_value(given, i);
        if (!is_whole(value, 0, layer->experts - 1))
            return fail(err, ERR_INVALID, "exclude holds %.9g; layer %u has experts 0 to %u", value,
                        layer->index, layer->experts - 1);
        excluded[(size_t)value] = true;
    }

    unsigned left = moed_max_top_k(layer->handle, excluded);
    if (request->span.top_k > left)
        return fail(err, ERR_INVALID,
                    "top_k is %u, but exclude leaves a token as few as %u of layer %u's experts",
                    request->span.top_k, left, layer->index);
    request->span.excluded = excluded;
    return OK;
}

/* Points span.logits to a new buffer with room for every token's logits. */
static enum status take_logits(struct request *request, struct error *err)
{
    size_t count = request->span.tokens * request->layer->experts;

    TRY(buffer_take(&request->logits, request->budget, count * sizeof(float), err));
    request->span.logits = (float *)request->logits.bytes;
    return OK;
}

/* Copies the token_ids input to the span. Each must be in the layer's vocabulary. */
static enum status read_token_ids(struct request *request, struct error *err)
{
    const struct array_view *given = &request->inputs[INPUT_TOKEN_IDS];
    const size_t last_id = request->layer->vocab_size - 1, count = request->span.tokens;

    TRY(buffer_take(&request->token_ids, request->budget, count * sizeof(int32_t), err));
    int32_t *ids = (int32_t *)request->token_ids.bytes;
    for (size_t i = 0; i < count; i++) {
        double value = view_value(given, i);
        if (!is_whole(value, 0, (double)last_id))
            return fail(err, ERR_INVALID, "token_ids%s is %.9g; layer %u takes ids from 0 to %zu",
                        shape_place(&given->shape, i).text, value, request->layer->index, last_id);
        ids[i] = (int32_t)value;
    }
    request->span.token_ids = ids;
    return OK;
}

/* Gives the span the router_tokens and the token_ids, each only if the layer's router reads it. */
static enum status fill_router_inputs(struct request *request, struct error *err)
{
    float *router_x = NULL;

    if (request->layer->needs_router_x)
        TRY(floats_of(request, INPUT_ROUTER_TOKENS, &router_x, err));
    request->span.router_x = router_x;
    return request->layer->vocab_size ? read_token_ids(request, err) : OK;
}

/* The tokens' own shape, or for unmerged outputs [..., top_k, an expert's outputs]. */
static struct shape outputs_shape(const struct request *request)
{
    const bool is_hidden = request->operation == MOED_PROJECT && request->projection != MOED_DOWN;
    struct shape shape = request->inputs[INPUT_TOKENS].shape;

    if (!is_unmerged(request))
        return shape;
    shape = with_last_length(shape, request->span.top_k);
    shape.lengths[shape.rank++] =
        is_hidden ? request->layer->d_hidden : request->layer->expert_d_model;
    return shape;
}

/* Points span.y to a new buffer with room for each expert's output. */
static enum status take_unmerged_outputs(struct request *request, struct error *err)
{
    const struct shape shape = outputs_shape(request);

    TRY(buffer_take(&request->unmerged, request->budget, shape_values(&shape) * sizeof(float),
                    err));
    request->span.y = (float *)request->unmerged.bytes;
    return OK;
}

/* Completes the span: converts the inputs to its arrays, checking their values, and takes buffers
 * for its results. Merged outputs get no buffer, since they overwrite the tokens. */
static enum status fill_span(struct request *request, struct error *err)
{
    struct moed_span *span = &request->span;
    size_t routing_bytes = span->tokens * span->top_k * sizeof(float);
    float *tokens;

    TRY(floats_of(request, INPUT_TOKENS, &tokens, err));
    span->operation = request->operation;
    span->projection = request->projection;
    span->activation = request->has_activation ? &request->activation : NULL;
    span->x = tokens;
    span->y = request->operation == MOED_ROUTE ? NULL : tokens;

    TRY(buffer_take(&request->experts, request->budget, routing_bytes, err));
    span->experts = (int32_t *)request->experts.bytes;
    if (span->routed) {
        TRY(read_experts(request, err));
        return is_unmerged(request) ? take_unmerged_outputs(request, err)
                                    : floats_of(request, INPUT_WEIGHTS, &span->weights, err);
    }
    TRY(buffer_take(&request->weights, request->budget, routing_bytes, err));
    span->weights = (float *)request->weights.bytes;
    TRY(fill_router_inputs(request, err));
    if (request->inputs[INPUT_EXCLUDE].data)
        TRY(read_excluded(request, err));
    return request->wants_logits ? take_logits(request, err) : OK;
}

enum status request_prepare(struct request *request, struct error *err)
{
    const struct array_view *tokens = &request->inputs[INPUT_TOKENS];
    struct moed_span *span = &request->span;
    enum dtype dtype =
        tokens->dtype == DTYPE_F64 || request->f32_outputs ? DTYPE_F32 : tokens->dtype;

    TRY(request_validate(request, err));
    TRY(fill_span(request, err));

    struct named_array *result = request->results;
    struct shape routing = with_last_length(tokens->shape, span->top_k);
    if (span->y)
        *result++ = (struct named_array){"outputs", span->y, dtype, outputs_shape(request)};
    if (!is_experts_call(request)) {
        *result++ = (struct named_array){"experts", span->experts, DTYPE_I32, routing};
        *result++ = (struct named_array){"weights", span->weights, DTYPE_F32, routing};
    }
    if (request->wants_logits)
        *result++ = (struct named_array){"logits", span->logits, DTYPE_F32,
                                         with_last_length(tokens->shape, request->layer->experts)};
    request->result_count = (size_t)(result - request->results);
    return OK;
}
