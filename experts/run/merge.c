/* merge.c - there are two ways to share out this work. The sums and their order are the same.
 *
 * By columns: a thread takes some output columns through every expert's down matrix, and sums as it
 * goes. That is one phase, and no expert's output leaves the thread's cache.
 *
 * Spread: with too few columns to go round, the threads share out the bundles instead, and store
 * each pair's output. A second phase then sums those, token by token.
 */
#include "experts/run/merge.h"

#include <string.h>

#include "experts/run/bundles.h"

/* Costs, in the unit of schedule.h: of storing one panel of a pair's output and reading it back on
 * another core, of starting on a bundle's weights, and of one more wait for the team. */
enum { STORE_COST = 8, START_COST = 128, WAIT_COST = 1536 };

static size_t column_panels(const struct batch *batch)
{
    return divide_up(batch->layer->d_model, PANEL_ROWS);
}

/* The cost of one panel of a bundle's down matrix. */
static size_t down_cost(const struct batch *batch, const struct bundle *bundle)
{
    return panel_cost(matrix_steps(&bundle_shape(batch->layer, bundle)->down.matrix),
                      bundle->count);
}

/* Whether an expert's output is multiplied by its pair's weight, which otherwise scaled its input.
 */
static bool weighs_output(const struct layer *layer, uint32_t expert)
{
    return !layer->weights_scale_input || expert == layer->rule.experts;
}

/* Copies a task's columns of a token's sums into its span's y, if the span wants the sum. A result
 * that is not finite is noted as an overflow. */
static void write_sums(const struct batch *batch, size_t token, struct task task, const float *sums)
{
    const struct place place = batch->ws->places[token];
    const size_t d_model = batch->layer->d_model;

    if (place.span->y && !span_is_unmerged(place.span) &&
        !write_panels(batch->ws->isa, place.span->y + place.index * d_model, d_model, task, sums,
                      1))
        note_overflow(place.span, place.index);
}

/* Copies a task's columns of one bundle's outputs to the spans that want each expert's output by
 * itself. A result that is not finite is noted as an overflow. */
static void write_unmerged(const struct batch *batch, struct task task, const float *expert_outputs)
{
    const struct plan *plan = &batch->ws->plan;
    const struct bundle *bundle = &plan->bundles[task.item];
    const size_t d_model = batch->layer->d_model;

    for (size_t t = 0; t < bundle->count; t++) {
        const struct pair *pair = &plan->pairs[bundle->first + t];
        const struct place place = batch->ws->places[pair->token];
        const struct moed_span *span = place.span;
        size_t first = (size_t)place.index * span->top_k;

        /* If a token names an expert twice, the first of the two pairs writes both outputs. */
        if (pair->index > place.first_pair &&
            batch->ws->pairs[pair->index - 1].expert == pair->expert)
            continue;
        for (size_t at = first; span_is_unmerged(span) && at < first + span->top_k; at++)
            if ((uint32_t)span->experts[at] == bundle->expert &&
                !write_panels(batch->ws->isa, span->y + at * d_model, d_model, task,
                              expert_outputs + t * PANEL_ROWS, bundle->count))
                note_overflow(place.span, place.index);
    }
}

/* Runs a task of down into the thread's scratch, and returns that: [panel][token][PANEL_ROWS]. */
static const float *run_down(const struct batch *batch, const struct worker *worker,
                             struct task task, struct task then)
{
    project_down(worker, task, then, worker->scratch->up);
    if (batch->any_unmerged)
        write_unmerged(batch, task, worker->scratch->up);
    return worker->scratch->up;
}

/* By columns --------------------------------------------------------------------------------- */

/* Computes a task's columns of every token's output. `then` is the thread's likely next task. */
static void merge_columns(const struct batch *batch, const struct worker *worker, struct task task,
                          struct task then)
{
    const struct plan *plan = &batch->ws->plan;
    const size_t width = (size_t)task.panels * PANEL_ROWS;
    float *totals = batch->ws->totals + task.first_panel * batch->tokens * PANEL_ROWS;

    memset(totals, 0, batch->tokens * width * sizeof *totals);
    for (task.item = 0; task.item < plan->bundle_count; task.item++) {
        const struct bundle *bundle = &plan->bundles[task.item];
        const struct task next = {task.item + 1, task.first_panel, task.panels};
        const float *outputs =
            run_down(batch, worker, task, next.item < plan->bundle_count ? next : then);

        batch->ws->isa->ops->merge(totals, outputs, task.panels, plan->pairs + bundle->first,
                                   bundle->count, weighs_output(batch->layer, bundle->expert));
    }
    for (size_t token = 0; token < batch->tokens; token++)
        write_sums(batch, token, task, totals + token * width);
}

static void merge_claim(void *context, struct seat seat, struct claim claim)
{
    const struct batch *batch = context;
    const struct worker worker = batch_worker(batch, seat);
    struct tasks tasks = schedule_tasks(&batch->ws->schedule, claim);

    for (struct task task; next_task(&tasks, &task);)
        merge_columns(batch, &worker, task, following_task(&tasks));
}

/* Every task reads all the hidden values, so tasks are as wide as TASK_PANELS allows. Only with
 * hardly more pairs than bundles may they shrink to 4 panels, to even out the threads' ends. */
static void merge_by_columns(struct batch *batch)
{
    struct workspace *ws = batch->ws;
    const size_t panels = column_panels(batch), threads = team_job_threads(ws->team);
    const size_t width = batch->pairs <= 2 * ws->plan.bundle_count ? 4 : TASK_PANELS;

    schedule_start(&ws->schedule, &batch->layer->experts->down.matrix, 1);
    schedule_add(&ws->schedule, panels, 1);
    team_run(ws->team, &(struct phase){.run = merge_claim,
                                       .context = batch,
                                       .most_claims = min_size(
                                           round_up(divide_up(panels, width), threads), panels),
                                       .pauses = batch->pauses});
}

/* Spread ------------------------------------------------------------------------------------- */

static float *stored_output(const struct batch *batch, const struct pair *pair)
{
    return batch->ws->expert_outputs + pair->index * column_panels(batch) * PANEL_ROWS;
}

/* Runs a claim's tasks of down, and stores each pair's output. */
static void store_claim(void *context, struct seat seat, struct claim claim)
{
    const struct batch *batch = context;
    const struct plan *plan = &batch->ws->plan;
    const struct worker worker = batch_worker(batch, seat);
    struct tasks tasks = schedule_tasks(&batch->ws->schedule, claim);

    for (struct task task; next_task(&tasks, &task);) {
        const struct bundle *bundle = &plan->bundles[task.item];
        const float *outputs = run_down(batch, &worker, task, following_task(&tasks));

        for (size_t t = 0; t < bundle->count; t++) /* an overflow will show in the sum */
            write_panels(batch->ws->isa, stored_output(batch, &plan->pairs[bundle->first + t]),
                         column_panels(batch) * PANEL_ROWS, task, outputs + t * PANEL_ROWS,
                         bundle->count);
    }
}

/* Sums a task's columns of the stored outputs of the token task.item, with totals as scratch. */
static void sum_token(const struct batch *batch, struct task task, float *totals)
{
    const struct place place = batch->ws->places[task.item];
    const struct pair *pairs = batch->ws->pairs + place.first_pair;

    memset(totals, 0, (size_t)task.panels * WORD_PLANE);
    for (size_t k = 0; k < pairs_per_token(batch->layer, place.span); k++)
        batch->ws->isa->ops->merge(
            totals, stored_output(batch, &pairs[k]) + (size_t)task.first_panel * PANEL_ROWS,
            task.panels, &(struct pair){.weight = pairs[k].weight}, 1,
            weighs_output(batch->layer, pairs[k].expert));
    write_sums(batch, task.item, task, totals);
}

/* Here the line stands for the panels of all the tokens' outputs, token after token. */
static void sum_claim(void *context, struct seat seat, struct claim claim)
{
    const struct batch *batch = context;
    const size_t panels = column_panels(batch), end = item_at(claim.to, batch->tokens * panels);

    for (size_t at = item_at(claim.from, batch->tokens * panels); at < end;) {
        const size_t count = min_size(min_size(end - at, panels - at % panels), TASK_PANELS);

        sum_token(batch,
                  (struct task){(uint32_t)(at / panels), (uint32_t)(at % panels), (uint32_t)count},
                  batch->ws->scratch[seat.number].up);
        at += count;
    }
}

static void merge_spread(struct batch *batch)
{
    struct workspace *ws = batch->ws;
    const size_t panels = column_panels(batch);

    start_bundle_schedule(ws, &batch->layer->experts->down.matrix);
    for (size_t b = 0; b < ws->plan.bundle_count; b++)
        schedule_add(&ws->schedule, panels, down_cost(batch, &ws->plan.bundles[b]));
    run_schedule(ws, (struct phase){.run = store_claim, .context = batch, .pauses = batch->pauses});
    team_run(ws->team, &(struct phase){.run = sum_claim,
                                       .context = batch,
                                       .most_claims = claims_for(batch->pairs * panels * STORE_COST,
                                                                 team_job_threads(ws->team))});
}

/* Whether spreading should be quicker. By columns, some threads idle while others take one panel
 * more, and each thread starts on every bundle and reads all the hidden values, at about half a
 * unit of cost for a step. */
static bool spreading_pays(const struct batch *batch)
{
    const struct plan *plan = &batch->ws->plan;
    const size_t panels = column_panels(batch), threads = team_job_threads(batch->ws->team);
    const size_t hidden_steps = batch->pairs * matrix_steps(&batch->layer->experts->down.matrix);
    size_t column_cost = 0;

    if (threads == 1 || !workspace_may_spread(threads, batch->layer->d_model))
        return false;
    for (size_t b = 0; b < plan->bundle_count; b++)
        column_cost += down_cost(batch, &plan->bundles[b]);
    return (column_cost + batch->pairs * STORE_COST) * panels / threads + WAIT_COST <
           column_cost * divide_up(panels, threads) + plan->bundle_count * START_COST +
               hidden_steps / 2;
}

void merge_experts(struct batch *batch)
{
    if (spreading_pays(batch))
        merge_spread(batch);
    else
        merge_by_columns(batch);
}
