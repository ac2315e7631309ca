/* run.c - the part of moed.h that checks spans, and cuts them into batches. */
#include <math.h>
#include <stdlib.h>

#include "experts/api/handles.h"
#include "experts/run/block.h"
#include "experts/run/product.h"

enum { DEFAULT_BATCH_TOKENS = 512 };

struct moed_workspace {
    struct workspace *workspace;       /* NULL until there is a layer to size it for */
    struct workspace_options capacity; /* what that workspace was made for */
    unsigned threads;

    /* The batch that is being put together. Each array has room for capacity.max_tokens. */
    struct moed_span *slices;
    struct origin {
        struct moed_span *span;
        size_t first_token;
    } * origins;
    size_t slice_count;
    struct batch_limit room;
};

/* Workspaces --------------------------------------------------------------------------------- */

enum status choose_threads(unsigned *threads, struct error *err)
{
    if (*threads > MOED_MAX_THREADS)
        return fail(err, ERR_USAGE, "%u threads pass the limit of %d", *threads, MOED_MAX_THREADS);
    *threads = *threads ? *threads : moed_default_threads();
    return OK;
}

enum status choose_batch_tokens(size_t *tokens, struct error *err)
{
    if (*tokens > MOED_MAX_BATCH_TOKENS)
        return fail(err, ERR_USAGE, "batches of %zu tokens pass the limit of %d", *tokens,
                    MOED_MAX_BATCH_TOKENS);
    *tokens = *tokens ? *tokens : DEFAULT_BATCH_TOKENS;
    return OK;
}

/* Readies the scratch memory for a layer's demands and the current number of threads. If it is too
 * small for either, one that covers both the old needs and the new replaces it, so it never
 * shrinks. A failure keeps the old memory. */
static enum status make_room(struct moed_workspace *ws, const struct demands *demands,
                             struct error *err)
{
    struct workspace_options wanted = ws->capacity;

    wanted.threads = (unsigned)max_size(wanted.threads, ws->threads);
    if (demands_merge(&wanted.demands, demands) || wanted.threads > ws->capacity.threads) {
        struct workspace *larger;
        TRY(workspace_create(&wanted, &larger, err));
        workspace_destroy(ws->workspace);
        ws->workspace = larger;
        ws->capacity = wanted;
    }
    workspace_use(ws->workspace, demands, ws->threads);
    return OK;
}

/* Checks a new workspace's threads and batch size, with defaults for 0, and allocates its lists of
 * slices. If there is a model, it also allocates scratch memory for all the model's layers. */
static enum status fill_workspace(struct moed_workspace *ws, const struct moed_model *model,
                                  struct error *err)
{
    TRY(choose_threads(&ws->threads, err));
    TRY(choose_batch_tokens(&ws->capacity.max_tokens, err));
    ws->slices = calloc(ws->capacity.max_tokens, sizeof *ws->slices);
    ws->origins = calloc(ws->capacity.max_tokens, sizeof *ws->origins);
    if (!ws->slices || !ws->origins)
        return fail(err, ERR_MEMORY, "out of memory");
    if (!model)
        return OK;
    const struct model *plan = model->model;
    struct demands demands = layer_demands(plan->layers, plan->layer_count, plan->isa);
    return make_room(ws, &demands, err);
}

int moed_workspace_create(const struct moed_model *model, unsigned threads, size_t batch_tokens,
                          struct moed_workspace **workspace, char *error)
{
    *workspace = malloc(sizeof **workspace);
    if (!*workspace)
        return fail(as_error(error), ERR_MEMORY, "out of memory");
    **workspace = (struct moed_workspace){.capacity.max_tokens = batch_tokens, .threads = threads};

    enum status status = fill_workspace(*workspace, model, as_error(error));
    if (status != OK) {
        moed_workspace_destroy(*workspace);
        *workspace = NULL;
    }
    return status;
}

void moed_workspace_destroy(struct moed_workspace *workspace)
{
    if (!workspace)
        return;
    workspace_destroy(workspace->workspace);
    free(workspace->slices);
    free(workspace->origins);
    free(workspace);
}

int moed_workspace_set_threads(struct moed_workspace *workspace, unsigned threads, char *error)
{
    TRY(choose_threads(&threads, as_error(error)));
    workspace->threads = threads;
    return OK;
}

/* Checking ----------------------------------------------------------------------------------- */

/* Whether a span is MOED_FORWARD or MOED_ROUTE, and does not bring its own routing. */
static bool uses_router(const struct moed_span *span)
{
    return span->operation <= MOED_ROUTE && !span->routed;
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

/* Fails with ERR_USAGE unless each of the `pairs` expert numbers is from 0 to count - 1. */
static enum status check_experts(const int32_t *experts, size_t pairs, unsigned count,
                                 struct error *err)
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

/* Checks a whole span against a layer: its operation and options and, unless it has no tokens, that
 * its buffers are there and that the router's inputs or the given experts are valid. */
static enum status check_span(const struct moed_layer *handle, const struct moed_span *span,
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
    return check_experts(span->experts, span->tokens * (span->top_k ? span->top_k : rule->top_k),
                         rule->experts, err);
}

/* Batches ------------------------------------------------------------------------------------ */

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
static void flush(struct moed_workspace *ws, const struct layer *layer)
{
    if (ws->slice_count)
        block_run(layer, ws->workspace, ws->slices, ws->slice_count);
    for (size_t i = 0; i < ws->slice_count; i++) {
        struct origin origin = ws->origins[i];
        if (ws->slices[i].overflow < ws->slices[i].tokens)
            origin.span->overflow =
                min_size(origin.span->overflow, origin.first_token + ws->slices[i].overflow);
    }
    ws->slice_count = 0;
    ws->room = workspace_limit(ws->workspace);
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
static void add_span(struct moed_workspace *ws, const struct moed_layer *layer,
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
        span->overflow = product_run(layer->layer, ws->workspace, &whole);
        return;
    }
    if (ws->slice_count && !same_activation(ws->slices->activation, span->activation))
        flush(ws, layer->layer);

    for (size_t first = 0, tokens; first < span->tokens; first += tokens) {
        if (ws->room.tokens == 0 || ws->room.pairs < whole.top_k)
            flush(ws, layer->layer);
        tokens =
            min_size(span->tokens - first, min_size(ws->room.tokens, ws->room.pairs / whole.top_k));
        ws->origins[ws->slice_count] = (struct origin){span, first};
        ws->slices[ws->slice_count++] = moed_slice(&widths, &whole, first, tokens);
        ws->room.tokens -= tokens;
        ws->room.pairs -= tokens * whole.top_k;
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
    unsigned top_k = 0;

    if (!layer || !layer->ready)
        return fail(err, ERR_USAGE, layer ? "the model has not been loaded" : "the layer is NULL");
    for (size_t i = 0; i < span_count; i++) {
        TRY(check_span(layer, &spans[i], err));
        spans[i].overflow = spans[i].tokens;
        top_k = (unsigned)max_size(top_k, spans[i].top_k);
    }
    struct demands demands = demands_of(layer, top_k);
    TRY(make_room(workspace, &demands, err));

    workspace->room = workspace_limit(workspace->workspace);
    for (size_t i = 0; i < span_count; i++)
        add_span(workspace, layer, &spans[i]);
    flush(workspace, layer->layer);

    for (size_t i = 0; i < span_count; i++)
        if (spans[i].overflow < spans[i].tokens)
            return report_overflow(spans[i].overflow, err);
    return OK;
}

int moed_multiply(struct moed_workspace *workspace, const struct moed_product *product, char *error)
{
    struct error *err = as_error(error);
    const struct moed_span span = {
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
    TRY(make_room(workspace, &demands, err));

    size_t overflow = product_run(layer->layer, workspace->workspace, &span);
    return overflow < span.tokens ? report_overflow(overflow, err) : OK;
}
