/* prepare.c - the tokens are prepared in runs, and the work for a run is a row of units:
 *
 *     | router's panel 0 | panel 1 | ... | the shared expert's gate | encoding |
 *
 * Any thread may do any unit. Whichever finishes a run's last unit then chooses the run's experts,
 * so the team does not have to wait between the logits and the choice.
 */
#include "experts/run/prepare.h"

#include <string.h>

#include "base/exp.h"

/* The router multiplies in f32, which takes this many times as long as the experts' integers. */
enum { ROUTER_COST = 3 };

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
        note_overflow(ws->places[token].span, ws->places[token].index);
    for (unsigned operand = OPERAND_F32 + 1; operand < OPERAND_COUNT; operand++) {
        size_t token_bytes = divide_up(d_model, STEP) * operand_bytes(operand);
        if (ws->operands >> operand & 1)
            encode_padded(ws->isa, operand, x, d_model, ws->inputs[operand] + token * token_bytes);
    }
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
        note_overflow(place.span, place.index);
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

/* Inserts a pair into count pairs that are sorted by expert, after any of the same expert. */
static void insert_pair(struct pair *pairs, size_t count, struct pair pair)
{
    for (; count > 0 && pairs[count - 1].expert > pair.expert; count--)
        pairs[count] = pairs[count - 1];
    pairs[count] = pair;
}

/* Writes a token's pairs into the workspace, in the order in which their outputs are summed: one
 * for each routed expert by ascending index, with its weight or else 1, and then any for the shared
 * expert, weighed by the sigmoid of its gate or else 1. A layer that averages the two halves the
 * weights, but not a gate's. A span with no y gets no pairs. */
static void list_pairs(const struct batch *batch, uint32_t token)
{
    const struct place place = batch->ws->places[token];
    const struct moed_span *span = place.span;
    const size_t first = (size_t)place.index * span->top_k;
    const bool shared = runs_shared(batch->layer, span);
    const float factor = shared && batch->layer->averages_shared ? 0.5F : 1;
    struct pair *pairs = batch->ws->pairs + place.first_pair;

    for (size_t k = 0; span->y && k < span->top_k; k++)
        insert_pair(pairs, k,
                    (struct pair){.token = token,
                                  .expert = (uint32_t)span->experts[first + k],
                                  .weight = span->weights ? factor * span->weights[first + k] : 1});
    if (shared) {
        const float *logit = batch->ws->shared_logits + (size_t)token * PANEL_ROWS;
        pairs[span->top_k] =
            (struct pair){.token = token,
                          .expert = batch->layer->rule.experts,
                          .weight = batch->gates_shared ? sigmoid_f32(*logit) : factor};
    }
    for (uint32_t k = 0; k < pairs_per_token(batch->layer, span); k++)
        pairs[k].index = place.first_pair + k;
}

static size_t units_in_run(const struct batch *batch)
{
    return batch->router_panels + batch->gates_shared + 1;
}

/* The cost of one unit, for a run of so many tokens. */
static size_t unit_cost(const struct batch *batch, size_t tokens)
{
    const size_t steps = divide_up(batch->layer->d_model, STEP);

    return units_in_run(batch) > 1 ? ROUTER_COST * panel_cost(steps, tokens)
                                   : ENCODE_COST * steps * tokens;
}

size_t prepare_cost(const struct batch *batch)
{
    return units_in_run(batch) * unit_cost(batch, batch->tokens);
}

/* Does a task's units of the run task.item, and chooses the run's experts if no unit is left. */
static void prepare_run(const struct batch *batch, const struct worker *worker, struct task task)
{
    const struct workspace *ws = batch->ws;
    const size_t first = task.item * batch->run_tokens, end = task.first_panel + task.panels;
    const size_t count = min_size(batch->run_tokens, batch->tokens - first);
    const size_t gate_unit = batch->router_panels;

    if (task.first_panel < gate_unit) {
        struct task panels = task;
        panels.panels = (uint32_t)min_size(end, gate_unit) - task.first_panel;
        project_logits(worker, &batch->layer->router, first, count, panels, ws->logits);
    }
    if (batch->gates_shared && task.first_panel <= gate_unit && gate_unit < end)
        project_logits(worker, &batch->layer->shared_gate, first, count, (struct task){.panels = 1},
                       ws->shared_logits);
    for (size_t t = 0; end == units_in_run(batch) && batch->pairs > 0 && t < count; t++)
        encode_token(batch, first + t);

    if (atomic_fetch_sub(&ws->units_left[task.item], task.panels) > task.panels)
        return;
    for (size_t token = first; token < first + count; token++) {
        choose_experts(batch, token);
        list_pairs(batch, (uint32_t)token);
    }
}

static void prepare_claim(void *context, struct seat seat, struct claim claim)
{
    const struct batch *batch = context;
    const struct worker worker = batch_worker(batch, seat);
    struct tasks tasks = schedule_tasks(&batch->ws->schedule, claim);

    for (struct task task; next_task(&tasks, &task);)
        prepare_run(batch, &worker, task);
}

void prepare_tokens(struct batch *batch)
{
    struct workspace *ws = batch->ws;
    const size_t units = units_in_run(batch);

    /* Long runs share the reading of the router, but every thread should get two units. */
    const size_t most = batch->tokens * units / (2 * (size_t)team_job_threads(ws->team));
    batch->run_tokens = even_share(batch->tokens, min_size(max_size(most, 1), ROUTER_TOKENS));

    schedule_start(&ws->schedule, NULL, 1);
    for (size_t first = 0; first < batch->tokens; first += batch->run_tokens) {
        atomic_store_explicit(&ws->units_left[ws->schedule.count], (unsigned)units,
                              memory_order_relaxed);
        schedule_add(&ws->schedule, units,
                     unit_cost(batch, min_size(batch->run_tokens, batch->tokens - first)));
    }
    const size_t claims = claims_for(schedule_cost(&ws->schedule), team_job_threads(ws->team));
    team_run(ws->team, &(struct phase){.run = prepare_claim,
                                       .context = batch,
                                       .most_claims = min_size(claims, ws->schedule.count * units),
                                       .pauses = batch->pauses});
}
