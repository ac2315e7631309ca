#include "experts/run/workspace.h"

#include "base/pages.h"

/* The workspace is one mapping, in which AddressSanitizer would see no overrun without gaps. */
#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
enum { GAP = CACHE_LINE };
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)   (void)0
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) (void)0
enum { GAP = 0 };
#endif

/* The bit that stands for a projection's operand in struct demands, or 0 if it has no matrix. */
static unsigned operand_bit(const struct isa *isa, const struct projection *projection)
{
    return has_matrix(projection) ? 1U << operand_of(isa, projection) : 0;
}

/* One layer's demands, as the largest over its routed and shared experts; isa is left NULL.
 * Matrices with no down projection demand only what a product needs. */
static struct demands demands_of_layer(const struct layer *layer, const struct isa *isa)
{
    const size_t steps = divide_up(layer->d_model, STEP);
    struct demands most = {.steps = steps,
                           .experts = layer->rule.experts,
                           .top_k = layer->rule.top_k,
                           .shared = has_matrix(&layer->shared.up),
                           .least_steps = steps};

    /* Matrices from moed_pack have no down projection, and serve only moed_multiply. That keeps its
     * encoded inputs in the room for hidden values. */
    if (!has_matrix(&layer->experts->down))
        return (struct demands){
            .experts = most.experts,
            .top_k = most.top_k,
            .hidden_panels = matrix_panels(&layer->experts->up.matrix),
            .routed_hidden = steps * operand_bytes(operand_of(isa, &layer->experts->up)),
        };
    if (has_matrix(&layer->latent_in))
        most.least_steps = most.latent_steps = matrix_panels(&layer->latent_in.matrix);
    for (size_t e = 0; e <= layer->rule.experts; e++) {
        const struct expert *expert = layer_expert(layer, e);
        size_t *hidden = expert == &layer->shared ? &most.shared_hidden : &most.routed_hidden;
        *hidden = max_size(*hidden, hidden_bytes(isa, expert));
        most.hidden_panels = max_size(most.hidden_panels, matrix_panels(&expert->up.matrix));
        most.operands |= operand_bit(isa, &expert->gate) | operand_bit(isa, &expert->up);
        if (expert->down.reordered) {
            most.operands |= operand_bit(isa, &expert->down);
            most.reordered_steps = most.hidden_panels;
        }
    }
    return most;
}

bool demands_merge(struct demands *demands, const struct demands *more)
{
    const struct demands before = *demands;

    *demands = (struct demands){
        .isa = before.isa ? before.isa : more->isa,
        .steps = max_size(before.steps, more->steps),
        .experts = max_size(before.experts, more->experts),
        .top_k = max_size(before.top_k, more->top_k),
        .hidden_panels = max_size(before.hidden_panels, more->hidden_panels),
        .routed_hidden = max_size(before.routed_hidden, more->routed_hidden),
        .shared_hidden = max_size(before.shared_hidden, more->shared_hidden),
        .operands = before.operands | more->operands,
        .shared = before.shared | more->shared,
        .reordered_steps = max_size(before.reordered_steps, more->reordered_steps),
        .latent_steps = max_size(before.latent_steps, more->latent_steps),
        .least_steps = min_size(before.least_steps - 1, more->least_steps - 1) + 1, /* 0 wraps */
    };
    return memcmp(demands, &before, sizeof before) != 0;
}

struct demands layer_demands(const struct layer *layers, size_t count, const struct isa *isa)
{
    struct demands most = {.isa = isa};

    for (size_t i = 0; i < count; i++) {
        struct demands own = demands_of_layer(&layers[i], isa);
        demands_merge(&most, &own);
    }
    return most;
}

/* Hands out aligned pieces of memory, or with no memory only adds up their sizes. */
struct carver {
    uint8_t *memory;
    size_t used;
};

/* The next piece, for count elements of a size. NULL if the carver only adds up sizes. */
static void *carve(struct carver *carver, size_t count, size_t size)
{
    void *piece = carver->memory ? carver->memory + carver->used : NULL;

    carver->used += round_up(count * size, CACHE_LINE) + GAP;
    if (piece)
        ASAN_POISON_MEMORY_REGION((uint8_t *)piece + count * size, GAP);
    return piece;
}

/* Carves ws->scratch, and for each thread the buffers for its gathered inputs and for a task's
 * results of gate and up. */
static void carve_scratch(struct workspace *ws, struct carver *carver, const struct demands *most,
                          size_t threads)
{
    /* Every pair may go to one expert: a token may name it twice, and a product has no other. */
    size_t tokens = min_size(ws->limit.pairs, BUNDLE_TOKENS);
    size_t step_bytes = min_size(tokens, ROUTER_TOKENS) * operand_bytes(OPERAND_F32);

    for (unsigned operand = 0; operand < OPERAND_COUNT; operand++)
        if (most->operands >> operand & 1)
            step_bytes = max_size(step_bytes, tokens * operand_bytes(operand));

    ws->scratch = carve(carver, threads, sizeof *ws->scratch);
    for (size_t thread = 0; thread < threads; thread++) {
        struct scratch scratch = {0};
        scratch.gathered = carve(carver, max_size(most->steps, most->reordered_steps), step_bytes);
        scratch.gate = carve(carver, TASK_PANELS * tokens, WORD_PLANE);
        scratch.up = carve(carver, TASK_PANELS * tokens, WORD_PLANE);
        if (ws->scratch)
            ws->scratch[thread] = scratch;
    }
}

/* Carves the buffers that a layer with latent projections keeps between its stages. */
static struct latent_buffers carve_latent(struct carver *carver, size_t tokens,
                                          const struct demands *most)
{
    struct latent_buffers buffers;

    buffers.spans = carve(carver, tokens, sizeof *buffers.spans);
    buffers.tokens = carve(carver, tokens * most->steps, WORD_PLANE);
    buffers.routed = carve(carver, tokens * most->steps, WORD_PLANE);
    buffers.latent = carve(carver, tokens * most->latent_steps, WORD_PLANE);
    buffers.experts = carve(carver, tokens, sizeof *buffers.experts);
    buffers.weights = carve(carver, tokens, sizeof *buffers.weights);
    return buffers;
}

/* Places every array of a workspace in memory, after the struct itself. With NULL for memory, only
 * the result's sizes are of use. */
static struct workspace lay_out(const struct workspace_options *options, void *memory)
{
    const struct demands most = options->demands;
    const bool spreads = workspace_may_spread(options->threads, most.least_steps * STEP);
    struct carver carver = {memory, round_up(sizeof(struct workspace), CACHE_LINE)};
    size_t tokens = options->max_tokens, routed = max_size(tokens * most.top_k, most.experts);
    size_t pairs = routed + (most.shared ? tokens : 0);
    size_t bundles = plan_most_bundles(pairs, (unsigned)most.experts + 1);
    size_t router_panels = divide_up(most.experts, PANEL_ROWS);
    struct workspace ws = {
        .team = options->team,
        .limit = {tokens, routed},
        .hidden_bytes = max_size(routed * most.routed_hidden + tokens * most.shared_hidden,
                                 most.steps * operand_bytes(OPERAND_F32)), /* a product's input */
    };

    workspace_use(&ws, &most);
    ws.places = carve(&carver, tokens, sizeof *ws.places);
    ws.in_order = carve(&carver, tokens, sizeof *ws.in_order);
    for (unsigned operand = OPERAND_F32 + 1; operand < OPERAND_COUNT; operand++)
        if (most.operands >> operand & 1)
            ws.inputs[operand] = carve(&carver, tokens * most.steps, operand_bytes(operand));
    ws.logits = carve(&carver, tokens * router_panels, WORD_PLANE);
    ws.shared_logits = carve(&carver, tokens, WORD_PLANE);
    ws.pairs = carve(&carver, pairs, sizeof *ws.pairs);
    ws.plan.places = carve(&carver, MOST_STRETCHES * (most.experts + 1), sizeof *ws.plan.places);
    ws.plan.pairs = carve(&carver, pairs, sizeof *ws.plan.pairs);
    ws.plan.bundles = carve(&carver, bundles, sizeof *ws.plan.bundles);
    ws.hidden_offsets = carve(&carver, bundles, sizeof *ws.hidden_offsets);
    ws.hidden = carve(&carver, ws.hidden_bytes, 1);
    ws.expert_outputs = carve(&carver, spreads ? pairs * most.steps : 0, WORD_PLANE);
    ws.totals = carve(&carver, tokens * most.steps, WORD_PLANE);
    ws.units_left = carve(&carver, tokens, sizeof *ws.units_left);
    ws.schedule.items = carve(&carver, max_size(tokens, bundles) + 1, sizeof *ws.schedule.items);
    carve_scratch(&ws, &carver, &most, options->threads);
    if (most.latent_steps)
        ws.latent = carve_latent(&carver, tokens, &most);
    ws.bytes = carver.used;
    return ws;
}

size_t workspace_bytes(const struct workspace_options *options)
{
    return lay_out(options, NULL).bytes;
}

enum status workspace_create(const struct workspace_options *options, struct workspace **workspace,
                             struct error *err)
{
    size_t bytes = workspace_bytes(options);
    struct workspace *ws = pages_alloc(bytes);

    if (!ws)
        return fail(err, ERR_MEMORY, "no memory for %zu MiB of scratch", bytes >> 20);
    *ws = lay_out(options, ws);
    for (uint32_t token = 0; token < options->max_tokens; token++)
        ws->in_order[token] = (struct pair){.token = token, .weight = 1};
    *workspace = ws;
    return OK;
}

void workspace_destroy(struct workspace *workspace)
{
    if (!workspace)
        return;
    ASAN_UNPOISON_MEMORY_REGION(workspace, workspace->bytes);
    pages_free(workspace, workspace->bytes);
}

void workspace_use(struct workspace *workspace, const struct demands *demands)
{
    workspace->isa = demands->isa;
    workspace->operands = demands->operands;
    workspace->routed_hidden = demands->routed_hidden;
}

struct batch_limit workspace_limit(const struct workspace *workspace)
{
    return workspace->limit;
}
