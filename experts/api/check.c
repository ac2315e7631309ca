#include "experts/api/check.h"

#include <math.h>

enum status check_layer(const struct moed_layer *layer, struct error *err)
{
    if (!layer || !layer->ready)
        return fail(err, ERR_USAGE, layer ? "the model has not been loaded" : "the layer is NULL");
    return OK;
}

/* Refuses a span's activation if its function, numbers or soft caps are invalid. It also refuses a
 * MOED_EXPERTS span with no activation, if the layer has none of its own. */
static enum status check_activation(const struct moed_layer *layer, const struct moed_span *span,
                                    struct error *err)
{
    const struct moed_activation *a = span->activation;

    if (!a && layer->experts_only && span->operation == MOED_EXPERTS)
        return fail(err, ERR_USAGE, "the experts need an activation: %s", layer->experts_only);
    if (a && ((unsigned)a->function >= MOED_FUNCTION_COUNT || !isfinite(a->beta) ||
              !isfinite(a->up_offset) || !(a->limit >= 0)))
        return fail(err, ERR_USAGE,
                    "an activation needs a known function, a finite beta and up_offset, and a "
                    "limit that is not negative");
    if (a && (a->gate_soft_cap != 0 || a->up_soft_cap != 0) &&
        (a->function != MOED_SWISH || a->limit != 0 ||
         !isfinite(a->gate_soft_cap + a->up_soft_cap) || a->gate_soft_cap < 0 ||
         a->up_soft_cap < 0))
        return fail(err, ERR_USAGE,
                    "soft caps must be finite and not negative, and need MOED_SWISH with no limit");
    return OK;
}

/* Checks that the layer can do what a span asks: a known operation, no routing in a layer that has
 * only experts, a projection that exists, a top_k within the limit, and a valid activation. */
static enum status check_operation(const struct moed_layer *handle, const struct moed_span *span,
                                   struct error *err)
{
    const struct layer *layer = handle->layer;
    unsigned most = uses_router(span) ? routing_most_experts(&layer->rule) : layer->rule.experts;

    if ((unsigned)span->operation > MOED_PROJECT)
        return fail(err, ERR_USAGE, "operation %d is no enum moed_operation", (int)span->operation);
    if (span->operation <= MOED_ROUTE && handle->experts_only)
        return fail(err, ERR_USAGE, "only the layer's experts can run: %s", handle->experts_only);
    if (span->operation == MOED_PROJECT &&
        ((unsigned)span->projection >= MOED_PROJECTION_COUNT ||
         !has_matrix(expert_projection(layer->experts, span->projection))))
        return fail(err, ERR_USAGE, "the experts have no projection %d", (int)span->projection);
    if (span->top_k > most)
        return fail(err, ERR_USAGE, "top_k is %u, but the layer takes at most %u", span->top_k,
                    most);
    return check_activation(handle, span, err);
}

unsigned moed_max_top_k(const struct moed_layer *layer, const bool *excluded)
{
    const struct routing_rule *rule = &layer->layer->rule;

    if (layer->layer->vocab_size) /* its table gives each token id exactly top_k experts */
        return rule->top_k;
    return excluded ? routing_most_without(rule, excluded) : routing_most_experts(rule);
}

/* Refuses logits or excluded in a span that uses no router, and exclusions that could leave a token
 * fewer than top_k experts. */
static enum status check_router_options(const struct moed_layer *layer,
                                        const struct moed_span *span, struct error *err)
{
    unsigned top_k = span->top_k ? span->top_k : layer->layer->rule.top_k;

    if ((span->logits || span->excluded) && !uses_router(span))
        return fail(err, ERR_USAGE, "a span that uses no router takes neither logits nor excluded");
    if (span->excluded && top_k > moed_max_top_k(layer, span->excluded))
        return fail(err, ERR_USAGE, "top_k is %u, but excluded leaves a token as few as %u experts",
                    top_k, moed_max_top_k(layer, span->excluded));
    return OK;
}

enum status check_experts(const int32_t *experts, size_t pairs, unsigned count, struct error *err)
{
    for (size_t i = 0; i < pairs; i++)
        if ((uint32_t)experts[i] >= count)
            return fail(err, ERR_USAGE, "expert %d is chosen, but they are numbered 0 to %u",
                        experts[i], count - 1);
    return OK;
}

/* Checks what a span that uses the router must bring besides x: router_x if the router reads that,
 * or token_ids within the vocabulary if the layer routes by id. A layer that routes by id also
 * refuses excluded experts, and any top_k but its own. */
static enum status check_router_inputs(const struct layer *layer, const struct moed_span *span,
                                       struct error *err)
{
    if (layer->router_norm && !span->router_x)
        return fail(err, ERR_USAGE, "layer %u routes by router_x, which is NULL", layer->index);
    if (!layer->token_experts)
        return OK;
    if (!span->token_ids)
        return fail(err, ERR_USAGE, "layer %u routes by token_ids, which is NULL", layer->index);
    if (span->excluded)
        return fail(err, ERR_USAGE, "layer %u routes by token_ids, so it excludes no expert",
                    layer->index);
    if (span->top_k && span->top_k != layer->rule.top_k)
        return fail(err, ERR_USAGE, "top_k is %u, but layer %u gives each token id %u experts",
                    span->top_k, layer->index, layer->rule.top_k);
    for (size_t i = 0; i < span->tokens; i++)
        if ((uint32_t)span->token_ids[i] >= layer->vocab_size)
            return fail(err, ERR_USAGE, "token_ids[%zu] is %d, but ids run from 0 to %zu", i,
                        span->token_ids[i], layer->vocab_size - 1);
    return OK;
}

/* Refuses a MOED_PROJECT span whose y overlaps its x. A long one takes several passes, and each
 * would overwrite the next one's inputs. */
static enum status check_apart(const struct layer *layer, const struct moed_span *span,
                               size_t pairs, struct error *err)
{
    const struct matrix *m = &expert_projection(layer->experts, span->projection)->matrix;

    if ((uintptr_t)span->x < (uintptr_t)(span->y + pairs * m->rows) &&
        (uintptr_t)span->y < (uintptr_t)(span->x + span->tokens * m->cols))
        return fail(err, ERR_USAGE, "a projection's y may not overlap its x");
    return OK;
}

enum status check_arguments(const struct moed_layer *handle, const struct moed_span *span,
                            struct error *err)
{
    const struct routing_rule *rule = &handle->layer->rule;
    const char *missing = !span->x                                          ? "x"
                          : !span->y && span->operation != MOED_ROUTE       ? "y"
                          : !span->experts                                  ? "experts"
                          : !span->weights && span->operation <= MOED_ROUTE ? "weights"
                                                                            : NULL;

    TRY(check_operation(handle, span, err));
    TRY(check_router_options(handle, span, err));
    if (span->tokens == 0)
        return OK;
    if (missing)
        return fail(err, ERR_USAGE, "a span's %s is NULL", missing);
    if (uses_router(span))
        return check_router_inputs(handle->layer, span, err);

    const size_t pairs = span->tokens * (span->top_k ? span->top_k : rule->top_k);
    if (span->operation == MOED_PROJECT)
        TRY(check_apart(handle->layer, span, pairs, err));
    return check_experts(span->experts, pairs, rule->experts, err);
}
