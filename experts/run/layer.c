/* layer.c - takes a batch through its phases. The leader waits for the team after each:
 *
 *     prepare.c        here                  merge.c
 *     route, encode -> plan -> gate and up -> down and the sum
 *
 * A few tokens whose experts are given are too little work to share, so the leader prepares them
 * alone, and only two waits remain.
 */
#include "experts/run/layer.h"

#include <assert.h>

#include "experts/run/bundles.h"
#include "experts/run/merge.h"
#include "experts/run/prepare.h"

/* Numbers the spans' tokens and pairs as one batch, in the workspace's places, and resets each
 * span's overflow. It notes whether the router and the shared expert's gate must run. */
static struct batch open_batch(const struct layer *layer, struct workspace *ws,
                               struct moed_span *spans, size_t span_count)
{
    struct batch batch = {.layer = layer, .ws = ws, .activation = spans->activation};
    size_t routed_pairs = 0;

    ws->batches++;
    for (struct moed_span *span = spans; span < spans + span_count; span++) {
        const size_t pairs = pairs_per_token(layer, span);

        routed_pairs += span->y ? span->tokens * span->top_k : 0;
        assert(batch.tokens + span->tokens <= ws->limit.tokens && routed_pairs <= ws->limit.pairs);
        span->overflow = span->tokens;
        if (!span->routed)
            batch.router_panels = matrix_panels(&layer->router.matrix);
        batch.gates_shared |= runs_shared(layer, span) && has_matrix(&layer->shared_gate);
        batch.any_unmerged |= span_is_unmerged(span);
        for (uint32_t index = 0; index < span->tokens; index++, batch.pairs += pairs)
            ws->places[batch.tokens++] = (struct place){span, index, (uint32_t)batch.pairs};
    }
    batch.pauses = workspace_pauses(ws, batch.tokens);
    return batch;
}

/* The steps that gate and up have together, for one panel of an expert's hidden values. */
static size_t up_steps(const struct expert *expert)
{
    return matrix_steps(&expert->up.matrix) * (has_matrix(&expert->gate) ? 2 : 1);
}

/* The bytes for one token's hidden values in any expert of this one's shape. Where there are
 * several, their formats may differ, and so may their operands. */
static size_t hidden_room(const struct batch *batch, const struct expert *shape)
{
    return shape == batch->layer->experts && batch->layer->rule.experts > 1
               ? batch->ws->routed_hidden
               : hidden_bytes(batch->ws->isa, shape);
}

/* Groups the pairs into bundles, gives each bundle room for its hidden values, and schedules gate
 * and up. */
static void plan_experts(const struct batch *batch)
{
    struct workspace *ws = batch->ws;

    plan_bundles(ws, batch->pairs, batch->layer->rule.experts + 1,
                 &batch->layer->experts->up.matrix);
    start_bundle_schedule(ws, &batch->layer->experts->up.matrix);
    for (size_t b = 0, offset = 0; b < ws->plan.bundle_count; b++) {
        const struct bundle *bundle = &ws->plan.bundles[b];
        const struct expert *expert = bundle_shape(batch->layer, bundle);

        ws->hidden_offsets[b] = offset;
        offset += bundle->count * hidden_room(batch, expert);
        schedule_add(&ws->schedule, matrix_panels(&expert->up.matrix),
                     panel_cost(up_steps(expert), bundle->count));
    }
}

static void up_claim(void *context, struct seat seat, struct claim claim)
{
    const struct batch *batch = context;
    const struct worker worker = batch_worker(batch, seat);
    struct tasks tasks = schedule_tasks(&batch->ws->schedule, claim);

    for (struct task task; next_task(&tasks, &task);)
        project_up(&worker, task, following_task(&tasks));
}

static void run_phases(void *context)
{
    struct batch *batch = context;

    prepare_tokens(batch);
    if (batch->pairs == 0)
        return;
    plan_experts(batch);
    run_schedule(batch->ws,
                 (struct phase){.run = up_claim, .context = batch, .pauses = batch->pauses});
    merge_experts(batch);
}

/* The cost of reading all of an expert's matrices. */
static size_t expert_cost(const struct expert *expert)
{
    return panel_cost(matrix_panels(&expert->up.matrix) * up_steps(expert) +
                          matrix_panels(&expert->down.matrix) * matrix_steps(&expert->down.matrix),
                      1);
}

size_t layer_threads(const struct layer *layer, size_t pairs)
{
    return pairs * expert_cost(layer->experts) / WORTH_A_THREAD;
}

void layer_run(const struct layer *layer, struct workspace *workspace, struct moed_span *spans,
               size_t span_count)
{
    struct batch batch = open_batch(layer, workspace, spans, span_count);

    if (batch.tokens > 0)
        team_work(
            workspace->team,
            max_size(prepare_cost(&batch) / WORTH_A_THREAD, layer_threads(layer, batch.pairs)),
            run_phases, &batch);
}
