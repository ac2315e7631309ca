/* block.c - a layer whose routed experts work in a latent space runs in stages, each of which is a
 * plain layer or a product:
 *
 *     x -+-> router ----------------.
 *        +-> latent_in -> routed experts -> latent_out -.
 *        '-> shared expert -----------------------------+-> y
 *
 * Only MOED_FORWARD takes every stage. MOED_ROUTE ends after the router, and MOED_EXPERTS brings
 * latent tokens of its own. The forward spans' tokens lie one after another in latent_buffers.
 */
#include "experts/run/block.h"

#include <string.h>

#include "experts/run/product.h"
#include "experts/run/workspace.h"

struct latent_batch {
    const struct layer *layer;
    struct workspace *ws;
    struct moed_span *spans;
    size_t span_count;
    size_t tokens; /* of the forward spans */

    /* What each_token is doing, and for adjust_token, to the outputs of which projection. */
    void (*step)(const struct latent_batch *batch, size_t token);
    const struct projection *projection;
    float *outputs;
};

enum stage { STAGE_ROUTER, STAGE_ROUTED, STAGE_SHARED };

/* Whether a span takes every stage, as MOED_FORWARD does. */
static bool is_forward(const struct moed_span *span)
{
    return span->y && span->operation != MOED_EXPERTS;
}

/* The plain layer that a stage runs: the layer itself for the router, only its routed experts at
 * the latent width, or a layer of one expert, which is the copy of the shared one in *shared. */
static struct layer stage_layer(const struct layer *layer, enum stage stage, struct expert *shared)
{
    *shared = layer->shared;
    if (stage == STAGE_ROUTER)
        return *layer;
    if (stage == STAGE_SHARED)
        return (struct layer){.d_model = layer->d_model, .rule.experts = 1, .experts = shared};
    return (struct layer){
        .d_model = layer->latent_in.matrix.rows, .rule = layer->rule, .experts = layer->experts};
}

/* What a span does in a stage; it has no tokens if it takes no part. For the router, it loses its
 * y. For the routed or shared experts, a forward span works in place in the latent buffers. first
 * is the number of forward tokens before the span. */
static struct moed_span stage_span(const struct latent_batch *batch, enum stage stage,
                                   struct moed_span span, size_t first)
{
    const struct latent_buffers *buffers = &batch->ws->latent;

    if (stage == STAGE_ROUTER) {
        span.y = NULL;
        span.tokens = span.routed ? 0 : span.tokens;
    } else if (!is_forward(&span)) {
        span.tokens = stage == STAGE_ROUTED && span.y ? span.tokens : 0;
        span.activation =
            stage == STAGE_ROUTED ? span.activation : NULL; /* or the batch takes it */
    } else if (stage == STAGE_ROUTED) {
        span.operation = MOED_EXPERTS;
        span.routed = true;
        span.x = span.y = buffers->latent + first * batch->layer->latent_in.matrix.rows;
    } else {
        float *tokens = buffers->tokens + first * batch->layer->d_model;
        span = (struct moed_span){.tokens = span.tokens,
                                  .top_k = 1,
                                  .x = tokens,
                                  .y = tokens,
                                  .experts = buffers->experts + first,
                                  .weights = buffers->weights + first};
    }
    return span;
}

/* Runs one stage for all the spans, and passes any overflow on to them. */
static void run_stage(const struct latent_batch *batch, enum stage stage)
{
    struct expert shared;
    const struct layer layer = stage_layer(batch->layer, stage, &shared);
    struct moed_span *staged = batch->ws->latent.spans;

    for (size_t i = 0, first = 0; i < batch->span_count; i++) {
        staged[i] = stage_span(batch, stage, batch->spans[i], first);
        first += is_forward(&batch->spans[i]) ? batch->spans[i].tokens : 0;
    }
    layer_run(&layer, batch->ws, staged, batch->span_count);
    for (size_t i = 0; i < batch->span_count; i++)
        if (staged[i].overflow < staged[i].tokens)
            batch->spans[i].overflow = min_size(batch->spans[i].overflow, staged[i].overflow);
}

static void step_claim(void *context, UNUSED struct seat seat, struct claim claim)
{
    const struct latent_batch *batch = context;

    for (size_t t = item_at(claim.from, batch->tokens); t < item_at(claim.to, batch->tokens); t++)
        batch->step(batch, t);
}

static void step_job(void *context)
{
    const struct latent_batch *batch = context;
    struct team *team = batch->ws->team;

    team_run(team, &(struct phase){.run = step_claim,
                                   .context = context,
                                   .most_claims = team_job_threads(team)});
}

/* Calls step for each forward token, on as many threads as copying the tokens would repay. */
static void each_token(struct latent_batch *batch,
                       void (*step)(const struct latent_batch *, size_t))
{
    const size_t cost = batch->tokens * divide_up(batch->layer->d_model, STEP) * ENCODE_COST;

    batch->step = step;
    team_work(batch->ws->team, cost / WORTH_A_THREAD, step_job, batch);
}

/* Applies a projection's scale and bias to one token's outputs. */
static void adjust_token(const struct latent_batch *batch, size_t token)
{
    const struct projection *projection = batch->projection;
    const float *bias = projection->bias, scale = projection->scale ? *projection->scale : 1;
    float *y = batch->outputs + token * projection->matrix.rows;

    for (size_t i = 0; i < projection->matrix.rows; i++)
        y[i] = y[i] * scale + (bias ? bias[i] : 0);
}

/* Sets y to the projection of x, with its scale and bias, for each forward token. */
static void project(struct latent_batch *batch, const struct projection *projection, const float *x,
                    float *y)
{
    struct expert only = {.up = *projection};
    const struct layer bare = {.rule.experts = 1, .experts = &only};
    struct moed_span span = {
        .projection = MOED_UP, .tokens = batch->tokens, .top_k = 1, .x = x, .y = y};

    product_run(&bare, batch->ws, &span); /* the next stage sees any overflow */
    batch->projection = projection;
    batch->outputs = y;
    if (projection->bias || projection->scale)
        each_token(batch, adjust_token);
}

/* Records in the workspace's places where each forward token comes from. It also sets batch->tokens
 * to their number. */
static void place_tokens(struct latent_batch *batch)
{
    batch->tokens = 0;
    for (struct moed_span *span = batch->spans; span < batch->spans + batch->span_count; span++)
        for (uint32_t index = 0; is_forward(span) && index < span->tokens; index++)
            batch->ws->places[batch->tokens++] = (struct place){span, index, 0};
}

/* Copies a forward token into the workspace, where the tokens lie one after another. */
static void read_token(const struct latent_batch *batch, size_t token)
{
    const size_t d_model = batch->layer->d_model;

    memcpy(batch->ws->latent.tokens + token * d_model, token_values(batch->ws, token, d_model),
           d_model * sizeof(float));
}

/* Writes into a forward token's y the sum of its routed experts and of the shared one, if there is
 * one. A sum that is not finite is recorded in the span's overflow. */
static void write_output(const struct latent_batch *batch, size_t token)
{
    const struct workspace *ws = batch->ws;
    const struct place place = ws->places[token];
    const size_t d_model = batch->layer->d_model;
    const bool has_shared = has_matrix(&batch->layer->shared.up);
    float *sums = ws->latent.routed + token * d_model;

    for (size_t i = 0; has_shared && i < d_model; i++)
        sums[i] += ws->latent.tokens[token * d_model + i];
    if (!ws->isa->ops->copy_finite(place.span->y + place.index * d_model, sums, d_model,
                                   PANEL_ROWS))
        note_overflow(place.span, place.index);
}

/* Takes a batch through the stages that are drawn at the top of this file. It sets each span's
 * overflow. */
static void run_latent(void *context)
{
    struct latent_batch *batch = context;
    const struct layer *layer = batch->layer;
    const struct latent_buffers *buffers = &batch->ws->latent;

    for (size_t i = 0; i < batch->span_count; i++)
        batch->spans[i].overflow = batch->spans[i].tokens;
    run_stage(batch, STAGE_ROUTER);
    place_tokens(batch);
    each_token(batch, read_token);
    project(batch, &layer->latent_in, buffers->tokens, buffers->latent);
    run_stage(batch, STAGE_ROUTED);
    if (batch->tokens == 0)
        return;
    project(batch, &layer->latent_out, buffers->latent, buffers->routed);
    if (has_matrix(&layer->shared.up))
        run_stage(batch, STAGE_SHARED);
    place_tokens(batch);
    each_token(batch, write_output);
}

void block_run(const struct layer *layer, struct workspace *workspace, struct moed_span *spans,
               size_t span_count)
{
    if (has_matrix(&layer->latent_in))
        team_hold(workspace->team, run_latent,
                  &(struct latent_batch){
                      .layer = layer, .ws = workspace, .spans = spans, .span_count = span_count});
    else
        layer_run(layer, workspace, spans, span_count);
}
