/* run.c - the part of moed.h that cuts spans into batches, and runs them. */
#include "experts/api/check.h"
#include "experts/api/workspace.h"
#include "experts/run/block.h"
#include "experts/run/product.h"
#include "experts/run/warm.h"

struct moed_span moed_slice(const struct moed_layer_info *layer, const struct moed_span *span,
                            size_t first_token, size_t tokens)
{
    const size_t first_pair = first_token * span->top_k;
    const bool is_latent = span->operation > MOED_ROUTE && layer->expert_d_model;
    const size_t width = is_latent ? layer->expert_d_model : layer->d_model;
    size_t inputs = width, outputs = width;
    struct moed_span slice = *span;

    if (span->operation == MOED_PROJECT) {
        inputs = span->projection == MOED_DOWN ? layer->d_hidden : width;
        outputs = span->top_k * (span->projection == MOED_DOWN ? width : layer->d_hidden);
    } else if (span_is_unmerged(span)) {
        outputs *= span->top_k;
    }
    slice.tokens = tokens;
    slice.x += first_token * inputs;
    slice.y = span->y ? span->y + first_token * outputs : NULL;
    slice.token_ids = span->token_ids ? span->token_ids + first_token : NULL;
    slice.router_x = span->router_x ? span->router_x + first_token * width : NULL;
    slice.experts += first_pair;
    slice.weights = span->weights ? span->weights + first_pair : NULL;
    slice.logits = span->logits ? span->logits + first_token * layer->experts : NULL;
    return slice;
}

/* Runs the batch that has been put together, if any, and starts an empty one. Where a slice
 * overflowed, it records the first such token in the caller's span. */
static void flush(struct batching *batching, const struct layer *layer)
{
    if (batching->slice_count)
        block_run(layer, batching->workspace, batching->slices, batching->slice_count);
    for (size_t i = 0; i < batching->slice_count; i++) {
        struct origin origin = batching->origins[i];
        if (batching->slices[i].overflow < batching->slices[i].tokens)
            origin.span->overflow =
                min_size(origin.span->overflow, origin.first_token + batching->slices[i].overflow);
    }
    batching->slice_count = 0;
    batching->room = workspace_limit(batching->workspace);
}

/* Whether two activations are equal in every member, or both NULL. */
static bool same_activation(const struct moed_activation *a, const struct moed_activation *b)
{
    return a == b ||
           (a && b && a->function == b->function && a->beta == b->beta && a->limit == b->limit &&
            a->up_offset == b->up_offset && a->limits_after == b->limits_after &&
            a->gate_soft_cap == b->gate_soft_cap && a->up_soft_cap == b->up_soft_cap);
}

/* Adds a span's tokens to the batch, in slices. It runs the batch whenever that is full, and first
 * if the batch has another activation. A MOED_PROJECT span joins no batch, and runs at once. */
static void add_span(struct batching *batching, const struct moed_layer *layer,
                     struct moed_span *span)
{
    const struct moed_layer_info widths = {.d_model = layer->layer->d_model,
                                           .experts = layer->layer->rule.experts,
                                           .expert_d_model = layer->layer->experts->up.matrix.cols};
    struct moed_span whole = *span;

    whole.top_k = span->top_k ? span->top_k : layer->layer->rule.top_k;
    whole.routed = !uses_router(span);
    whole.y = span->operation == MOED_ROUTE ? NULL : span->y;
    if (span->operation == MOED_PROJECT) {
        product_run(layer->layer, batching->workspace, &whole);
        span->overflow = whole.overflow;
        return;
    }
    if (batching->slice_count && !same_activation(batching->slices->activation, span->activation))
        flush(batching, layer->layer);

    for (size_t first = 0, tokens; first < span->tokens; first += tokens) {
        if (batching->room.tokens == 0 || batching->room.pairs < whole.top_k)
            flush(batching, layer->layer);
        tokens = min_size(span->tokens - first,
                          min_size(batching->room.tokens, batching->room.pairs / whole.top_k));
        batching->origins[batching->slice_count] = (struct origin){span, first};
        batching->slices[batching->slice_count++] = moed_slice(&widths, &whole, first, tokens);
        batching->room.tokens -= tokens;
        batching->room.pairs -= tokens * whole.top_k;
    }
}

/* What a layer needs of a workspace. A layer from moed_pack or moed_layer_create has no top_k of
 * its own, so its demand is raised to the caller's top_k. Any other layer ignores top_k. */
static struct demands demands_of(const struct moed_layer *layer, unsigned top_k)
{
    struct demands demands = layer->demands;

    if (layer->from_memory)
        demands.top_k = max_size(demands.top_k, top_k);
    return demands;
}

/* Fails with ERR_OVERFLOW, and a message that names the token. */
static enum status report_overflow(size_t token, struct error *err)
{
    return fail(err, ERR_OVERFLOW, "token %zu is not finite, or its result overflows f32", token);
}

int moed_run(struct moed_workspace *workspace, const struct moed_layer *layer,
             struct moed_span *spans, size_t span_count, char *error)
{
    struct error *err = as_error(error);
    struct batching *batching;
    unsigned top_k = 0;

    TRY(check_layer(layer, err));
    for (size_t i = 0; i < span_count; i++) {
        TRY(check_arguments(layer, &spans[i], err));
        spans[i].overflow = spans[i].tokens;
        top_k = (unsigned)max_size(top_k, spans[i].top_k);
    }
    struct demands demands = demands_of(layer, top_k);
    TRY(make_room(workspace, &demands, &batching, err));

    batching->room = workspace_limit(batching->workspace);
    for (size_t i = 0; i < span_count; i++)
        add_span(batching, layer, &spans[i]);
    flush(batching, layer->layer);

    for (size_t i = 0; i < span_count; i++)
        if (spans[i].overflow < spans[i].tokens)
            return report_overflow(spans[i].overflow, err);
    return OK;
}

int moed_multiply(struct moed_workspace *workspace, const struct moed_product *product, char *error)
{
    struct error *err = as_error(error);
    struct batching *batching;
    struct moed_span span = {
        .operation = MOED_PROJECT,
        .projection = MOED_UP,
        .tokens = product->tokens,
        .top_k = product->top_k ? product->top_k : 1,
        .x = product->x,
        .y = product->y,
        .experts = (int32_t *)product->choices,
    };

    if (!product->matrices || (span.tokens && (!span.x || !span.y)))
        return fail(err, ERR_USAGE, "a product needs matrices, x and y");
    const struct moed_layer *layer = &product->matrices->handle;
    const unsigned count = layer->layer->rule.experts;
    if (!span.experts && count > 1)
        return fail(err, ERR_USAGE, "a product with %u matrices needs choices", count);
    if (span.experts)
        TRY(check_experts(span.experts, span.tokens * span.top_k, count, err));
    struct demands demands = demands_of(layer, (unsigned)min_size(span.top_k, count));
    TRY(make_room(workspace, &demands, &batching, err));

    product_run(layer->layer, batching->workspace, &span);
    return span.overflow < span.tokens ? report_overflow(span.overflow, err) : OK;
}

int moed_warm(struct moed_workspace *workspace, const struct moed_layer *layer,
              const int32_t *experts, size_t count, moed_stop *stop, void *context, char *error)
{
    struct error *err = as_error(error);

    TRY(check_layer(layer, err));
    if (team_in_interlude(workspace->team))
        return fail(err, ERR_USAGE, "an interlude cannot warm experts");
    TRY(check_experts(experts, count, layer->layer->rule.experts + 1, err));
    warm_experts(layer->layer, workspace->team, experts, count, stop, context);
    return OK;
}
