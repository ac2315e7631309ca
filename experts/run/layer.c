/* layer.c - a batch's phases. The whole team goes through them together: each `omp for` and
 * `omp single` ends in a barrier, unless it says nowait. */
#include "experts/run/layer.h"

#include <assert.h>
#include <omp.h>
#include <string.h>

#include "base/exp.h"
#include "base/subnormals.h"
#include "experts/run/projection.h"

struct batch {
    const struct layer *layer;
    struct workspace *ws;
    size_t tokens, pairs;
    size_t router_panels; /* 0 if no token needs the router */
    bool gates_shared;    /* whether the shared expert has a gate that must be computed */
    bool any_unmerged;
};

/* Whether a span's tokens go through the layer's shared expert too. */
static bool runs_shared(const struct layer *layer, const struct moed_span *span)
{
    return span->y && span->operation != MOED_EXPERTS && has_matrix(&layer->shared.up);
}

/* Cuts the logits into tasks. Each run of ROUTER_TOKENS tokens is two items: the even one for the
 * router's matrix, and the odd one for the shared expert's gate. */
static void schedule_router(const struct batch *batch)
{
    struct schedule *schedule = &batch->ws->router_tasks;
    size_t runs = divide_up(batch->tokens, ROUTER_TOKENS);
    size_t cost = schedule_panel_cost(divide_up(batch->layer->d_model, STEP), ROUTER_TOKENS);

    schedule_start(schedule, batch->ws->threads,
                   runs * (batch->router_panels + batch->gates_shared) * cost);
    for (size_t run = 0; run < runs; run++) {
        schedule_add(schedule, 2 * run, batch->router_panels, cost);
        schedule_add(schedule, 2 * run + 1, batch->gates_shared, cost);
    }
}

/* Numbers the spans' tokens and pairs as one batch, in the workspace's places, and resets each
 * span's overflow. It notes whether the router and the shared expert's gate must run, and schedules
 * their tasks. */
static struct batch open_batch(const struct layer *layer, struct workspace *ws,
                               struct moed_span *spans, size_t span_count)
{
    struct batch batch = {.layer = layer, .ws = ws};
    size_t routed_pairs = 0;

    for (struct moed_span *span = spans; span < spans + span_count; span++) {
        routed_pairs += span->y ? span->tokens * span->top_k : 0;
        assert(batch.tokens + span->tokens <= ws->limit.tokens && routed_pairs <= ws->limit.pairs);
        span->overflow = span->tokens;
        if (!span->routed)
            batch.router_panels = matrix_panels(&layer->router.matrix);
        size_t shared = runs_shared(layer, span);
        batch.gates_shared |= shared && has_matrix(&layer->shared_gate);
        batch.any_unmerged |= span_is_unmerged(span);
        for (uint32_t index = 0; index < span->tokens; index++) {
            ws->places[batch.tokens++] = (struct place){span, index, (uint32_t)batch.pairs};
            batch.pairs += span->y ? span->top_k + shared : 0;
        }
    }
    schedule_router(&batch);
    return batch;
}

/* Converts one token into the workspace's inputs, once for each operand but f32 that the layer's
 * kernels take. If no router read the token, it also notes an overflow unless the token is
 * finite. */
static void encode_token(const struct batch *batch, size_t token)
{
    const struct workspace *ws = batch->ws;
    size_t d_model = batch->layer->d_model;
    const float *x = token_values(ws, token, d_model);

    /* A token that is not finite shows in its logits. If no router read the token, check it here,
     * because an activation such as ReLU could turn it into a finite result. */
    if ((ws->places[token].span->routed || !batch->router_panels || batch->layer->router_norm) &&
        !ws->isa->ops->copy_finite(NULL, x, d_model, PANEL_ROWS))
        note_overflow(ws->places[token]);
    for (unsigned operand = OPERAND_F32 + 1; operand < OPERAND_COUNT; operand++) {
        size_t token_bytes = divide_up(d_model, STEP) * operand_bytes(operand);
        if (ws->operands >> operand & 1)
            encode_padded(ws->isa, operand, x, d_model, ws->inputs[operand] + token * token_bytes);
    }
}

/* Runs one of the tasks that schedule_router made: some panels of the router's logits, or the
 * shared expert's gate, for a run of tokens. The results go into the workspace. */
static void compute_logits(const struct batch *batch, const struct worker *worker, struct task task)
{
    size_t first = (size_t)task.item / 2 * ROUTER_TOKENS;
    size_t count = min_size(ROUTER_TOKENS, batch->tokens - first);

    if (task.item % 2)
        project_logits(worker, &batch->layer->shared_gate, first, count, task,
                       batch->ws->shared_logits);
    else
        project_logits(worker, &batch->layer->router, first, count, task, batch->ws->logits);
}

/* Turns a token's logits into its span's experts and weights, unless the caller gave those. It
 * honours the span's exclusions and the layer's table of token ids, and copies the logits out if
 * the span asks. Logits that are not finite count as an overflow, and all become 0. A layer with no
 * router gives expert 0 a weight of 1. */
static void choose_experts(const struct batch *batch, size_t token)
{
    const struct layer *layer = batch->layer;
    struct place place = batch->ws->places[token];
    size_t top_k = place.span->top_k;
    int32_t *experts = place.span->experts + place.index * top_k;
    float *logits = batch->ws->logits + token * batch->router_panels * PANEL_ROWS;

    if (place.span->routed)
        return;
    float *weights = place.span->weights + place.index * top_k;
    if (!has_matrix(&layer->router)) {
        experts[0] = 0;
        weights[0] = 1;
        if (place.span->logits)
            place.span->logits[place.index] = 0;
        return;
    }
    if (!batch->ws->isa->ops->copy_finite(NULL, logits, layer->rule.experts, PANEL_ROWS)) {
        note_overflow(place);
        memset(logits, 0, layer->rule.experts * sizeof *logits);
    }
    if (place.span->logits)
        memcpy(place.span->logits + (size_t)place.index * layer->rule.experts, logits,
               layer->rule.experts * sizeof *logits);
    if (place.span->excluded)
        routing_exclude(&layer->rule, place.span->excluded, logits);
    if (layer->token_experts) {
        size_t id = (size_t)place.span->token_ids[place.index];
        memcpy(experts, layer->token_experts + id * top_k, top_k * sizeof *experts);
        route_weigh(&layer->rule, logits, place.span->top_k, experts, weights);
    } else {
        route_token(&layer->rule, layer->selection_bias, logits, place.span->top_k, experts,
                    weights);
    }
    if (layer->weight_factors)
        route_rescale(layer->weight_factors, place.span->top_k, experts, weights);
}

/* Writes a token's pairs into the workspace: one for each routed expert, with its weight or else 1,
 * and then any for the shared expert, weighed by the sigmoid of its gate or else 1. A layer that
 * averages the two halves the weights, but not a gate's. A span with no y gets no pairs. */
static void list_pairs(const struct batch *batch, uint32_t token)
{
    struct place place = batch->ws->places[token];
    struct pair *pair = batch->ws->pairs + place.first_pair;
    size_t top_k = place.span->top_k;
    bool shared = runs_shared(batch->layer, place.span);
    float factor = shared && batch->layer->averages_shared ? 0.5F : 1;

    if (!place.span->y)
        return;
    for (size_t at = place.index * top_k; at < (place.index + 1) * top_k; at++)
        *pair++ = (struct pair){token, (uint32_t)place.span->experts[at],
                                place.span->weights ? factor * place.span->weights[at] : 1};
    if (shared) {
        const float *logit = batch->ws->shared_logits + (size_t)token * PANEL_ROWS;
        *pair = (struct pair){token, batch->layer->rule.experts,
                              batch->gates_shared ? sigmoid_f32(*logit) : factor};
    }
}

/* The size of a bundle's down matrix, or of its gate and up together, as a schedule counts it. */
struct work {
    size_t panels, panel_cost;
};

/* The panels of a bundle's down matrix, or else of its up, and the cost of each for the bundle's
 * tokens. A gate doubles the cost of up's panels. */
static struct work bundle_work(const struct layer *layer, const struct bundle *bundle, bool down)
{
    const struct expert *expert = layer_expert(layer, bundle->expert);
    const struct matrix *m = down ? &expert->down.matrix : &expert->up.matrix;
    size_t steps = matrix_steps(m) * (!down && has_matrix(&expert->gate) ? 2 : 1);

    return (struct work){matrix_panels(m), schedule_panel_cost(steps, bundle->count)};
}

/* Cuts one phase into tasks, for every bundle: the down matrices, or else gate and up. */
static void schedule_bundles(const struct batch *batch, struct schedule *schedule, bool down)
{
    const struct plan *plan = &batch->ws->plan;
    size_t cost = 0;

    for (size_t b = 0; b < plan->bundle_count; b++) {
        struct work work = bundle_work(batch->layer, &plan->bundles[b], down);
        cost += work.panels * work.panel_cost;
    }
    schedule_start(schedule, batch->ws->threads, cost);
    for (size_t b = 0; b < plan->bundle_count; b++) {
        struct work work = bundle_work(batch->layer, &plan->bundles[b], down);
        schedule_add(schedule, b, work.panels, work.panel_cost);
    }
}

/* Groups the pairs into bundles, gives each bundle room for its hidden values, and schedules the
 * remaining phases. */
static void plan_experts(const struct batch *batch)
{
    struct workspace *ws = batch->ws;
    size_t panels = divide_up(batch->layer->d_model, PANEL_ROWS), offset = 0;

    plan_build(&ws->plan, ws->pairs, batch->pairs, batch->layer->rule.experts + 1);
    for (size_t b = 0; b < ws->plan.bundle_count; b++) {
        const struct bundle *bundle = &ws->plan.bundles[b];
        ws->hidden_offsets[b] = offset;
        offset += bundle->count * hidden_bytes(ws->isa, layer_expert(batch->layer, bundle->expert));
    }
    schedule_bundles(batch, &ws->up_tasks, false);
    if (workspace_spreads(ws->threads, batch->layer->d_model))
        schedule_bundles(batch, &ws->down_tasks, true);
    schedule_evenly(&ws->merge_tasks, ws->threads, panels);
}

/* Where a task's results of down are kept until they are merged; see workspace_spreads. */
static float *spread_outputs(const struct batch *batch, struct task task)
{
    const struct bundle *bundle = &batch->ws->plan.bundles[task.item];
    size_t first = bundle->first * divide_up(batch->layer->d_model, PANEL_ROWS);

    return batch->ws->expert_outputs +
           (first + (size_t)task.first_panel * bundle->count) * PANEL_ROWS;
}

/* Copies a merge task's columns of the totals into the y of every span that wants the sum. A result
 * that is not finite is noted as an overflow. */
static void write_outputs(const struct batch *batch, struct task task, const float *totals)
{
    const size_t d_model = batch->layer->d_model, width = (size_t)task.panels * PANEL_ROWS;

    for (size_t token = 0; token < batch->tokens; token++, totals += width) {
        struct place place = batch->ws->places[token];
        if (place.span->y && !span_is_unmerged(place.span) &&
            !write_panels(batch->ws->isa, place.span->y + place.index * d_model, d_model, task,
                          totals, 1))
            note_overflow(place);
    }
}

/* Copies a task's columns of one bundle's outputs to the spans that want each expert's output by
 * itself. A result that is not finite is noted as an overflow. */
static void write_unmerged(const struct batch *batch, struct task task, const float *expert_outputs)
{
    const struct plan *plan = &batch->ws->plan;
    const struct bundle *bundle = &plan->bundles[task.item];
    const size_t d_model = batch->layer->d_model;

    for (size_t t = 0; t < bundle->count; t++) {
        struct place place = batch->ws->places[plan->pairs[bundle->first + t].token];
        const struct moed_span *span = place.span;
        size_t first = (size_t)place.index * span->top_k;

        for (size_t at = first; span_is_unmerged(span) && at < first + span->top_k; at++)
            if ((uint32_t)span->experts[at] == bundle->expert &&
                !write_panels(batch->ws->isa, span->y + at * d_model, d_model, task,
                              expert_outputs + t * PANEL_ROWS, bundle->count))
                note_overflow(place);
    }
}

/* Computes a task's columns of every token's output: the weighted sum of its experts' down
 * projections, added in the order of the experts' indexes. It runs those projections itself unless
 * they had their own phase, and writes the sums, or else each expert's output, into the spans'
 * y. */
static void merge_columns(const struct batch *batch, const struct worker *worker, struct task task)
{
    const struct layer *layer = batch->layer;
    const struct plan *plan = &batch->ws->plan;
    size_t panel_totals = batch->tokens * PANEL_ROWS;
    float *totals = batch->ws->totals + task.first_panel * panel_totals;

    memset(totals, 0, task.panels * panel_totals * sizeof *totals);
    for (task.item = 0; task.item < plan->bundle_count; task.item++) {
        const struct bundle *bundle = &plan->bundles[task.item];
        bool weighted = !layer->weights_scale_input || bundle->expert == layer->rule.experts;
        float *expert_outputs = worker->scratch->up;

        if (workspace_spreads(batch->ws->threads, layer->d_model))
            expert_outputs = spread_outputs(batch, task);
        else
            project_down(worker, task, task.item + 1 < plan->bundle_count ? bundle + 1 : NULL,
                         expert_outputs);
        batch->ws->isa->ops->merge(totals, expert_outputs, task.panels, plan->pairs + bundle->first,
                                   bundle->count, weighted);
        if (batch->any_unmerged)
            write_unmerged(batch, task, expert_outputs);
    }
    write_outputs(batch, task, totals);
}

/* The team's first two phases: all the logits, and then each token's experts and pairs. */
static void route_batch(const struct batch *batch, const struct worker *worker)
{
    const struct workspace *ws = batch->ws;

#pragma omp for schedule(dynamic)
    for (size_t i = 0; i < ws->router_tasks.count; i++)
        compute_logits(batch, worker, ws->router_tasks.tasks[i]);

#pragma omp for schedule(static)
    for (size_t token = 0; token < batch->tokens; token++) {
        choose_experts(batch, token);
        list_pairs(batch, (uint32_t)token);
    }
}

/* The team's third phase: plans the bundles, and encodes the tokens. */
static void prepare_experts(const struct batch *batch)
{
#pragma omp single nowait
    plan_experts(batch);

    /* Planning is serial, so the other threads start on this meanwhile. */
#pragma omp for schedule(guided)
    for (size_t token = 0; token < batch->tokens; token++)
        encode_token(batch, token);
}

/* Does the work of route_batch and prepare_experts without the team, and so without their three
 * barriers, if no token needs a router and there are few. Returns whether it did. */
static bool prepare_alone(const struct batch *batch)
{
    if (batch->ws->router_tasks.count > 0 ||
        batch->tokens * divide_up(batch->layer->d_model, STEP) > FEW_STEPS)
        return false;

    uint64_t mode = flush_subnormals();
    for (uint32_t token = 0; token < batch->tokens; token++) {
        choose_experts(batch, token);
        list_pairs(batch, token);
        encode_token(batch, token);
    }
    plan_experts(batch);
    set_float_mode(mode);
    return true;
}

/* The team's last phases: gate and up, then down and the merge. */
static void run_experts(const struct batch *batch, const struct worker *worker)
{
    const struct workspace *ws = batch->ws;

#pragma omp for schedule(dynamic)
    for (size_t i = 0; i < ws->up_tasks.count; i++)
        project_up(worker, ws->up_tasks.tasks[i]);

    if (workspace_spreads(ws->threads, batch->layer->d_model)) {
#pragma omp for schedule(dynamic)
        for (size_t i = 0; i < ws->down_tasks.count; i++) {
            struct task task = ws->down_tasks.tasks[i];
            project_down(worker, task, NULL, spread_outputs(batch, task));
        }
    }

#pragma omp for schedule(dynamic) nowait
    for (size_t i = 0; i < ws->merge_tasks.count; i++)
        merge_columns(batch, worker, ws->merge_tasks.tasks[i]);
}

/* Whether the batch reads enough weights for more than one thread to pay: an estimated WORTH_A_TEAM
 * bytes, with each matrix counted once for every token that it multiplies. */
static bool needs_team(const struct batch *batch)
{
    const struct layer *layer = batch->layer;
    size_t expert_bytes =
        matrix_bytes(&layer->experts->up.matrix) + matrix_bytes(&layer->shared.up.matrix);

    return batch->tokens * matrix_bytes(&layer->router.matrix) + batch->pairs * 3 * expert_bytes >=
           WORTH_A_TEAM;
}

void layer_run(const struct layer *layer, struct workspace *workspace, struct moed_span *spans,
               size_t span_count)
{
    struct batch batch = open_batch(layer, workspace, spans, span_count);
    const bool prepared = prepare_alone(&batch);

#pragma omp parallel num_threads(workspace->threads) if (needs_team(&batch))
    {
        struct worker worker = {layer, workspace, &workspace->scratch[omp_get_thread_num()],
                                spans->activation};
        uint64_t mode = flush_subnormals();

        worker.scratch->gathered_pairs = NULL;
        if (!prepared)
            route_batch(&batch, &worker);
        if (!prepared && batch.pairs > 0)
            prepare_experts(&batch);
        if (batch.pairs > 0)
            run_experts(&batch, &worker);
        set_float_mode(mode);
    }
}
