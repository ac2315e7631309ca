/* product.c - a product has two phases. First the team encodes the inputs, lined up by expert as
 * the kernels read them. Then it multiplies, in tasks of some panels of one expert's matrix. */
#include "experts/run/product.h"

#include <string.h>

#include "experts/run/bundles.h"
#include "experts/run/matmul.h"

/* Inputs are encoded this many steps at a time, on the stack. */
enum { ENCODED_STEPS = 32 };

/* As many of a span's pairs as fit the workspace, which go through the weights together. */
struct pass {
    const struct layer *layer;
    struct workspace *ws;
    struct moed_span *span;
    const struct matrix *shape; /* the first expert's */
    size_t input_bytes; /* the room for one encoded input, of the widest operand that any expert
                           takes */
    size_t first_pair, pairs;
    bool pauses; /* for the team's interlude */
};

/* The matrix that the pass multiplies by in one expert. A checkpoint may give each its own format.
 */
static const struct projection *projection_of(const struct pass *pass, size_t expert)
{
    return expert_projection(&pass->layer->experts[expert], pass->span->projection);
}

/* The size of one encoded input, in the widest operand that any expert's matrix takes. */
static size_t most_input_bytes(const struct pass *pass)
{
    size_t bytes = operand_bytes(operand_of(pass->ws->isa, projection_of(pass, 0)));

    for (size_t e = 1; e < pass->layer->rule.experts; e++)
        if (projection_of(pass, e)->matrix.format != pass->shape->format)
            bytes =
                max_size(bytes, operand_bytes(operand_of(pass->ws->isa, projection_of(pass, e))));
    return matrix_steps(pass->shape) * bytes;
}

/* Groups the pass's pairs into bundles by expert, and schedules their matrices. */
static void plan_pass(const struct pass *pass)
{
    struct workspace *ws = pass->ws;
    const int32_t *experts = pass->span->experts;
    const size_t steps = matrix_steps(pass->shape), panels = matrix_panels(pass->shape);

    for (uint32_t i = 0; i < pass->pairs; i++)
        ws->pairs[i] = (struct pair){
            .expert = experts ? (uint32_t)experts[pass->first_pair + i] : 0, .index = i};
    plan_bundles(ws, pass->pairs, pass->layer->rule.experts, pass->shape);
    start_bundle_schedule(ws, pass->shape);
    for (size_t b = 0; b < ws->plan.bundle_count; b++)
        schedule_add(&ws->schedule, panels, panel_cost(steps, ws->plan.bundles[b].count));
}

/* Encodes the input of a bundle's nth pair into the bundle's [step][pair] blocks. It reorders the
 * values first if the expert's matrix is reordered. */
static void encode_input(const struct pass *pass, const struct bundle *bundle, size_t nth)
{
    const struct workspace *ws = pass->ws;
    const enum operand operand = operand_of(ws->isa, projection_of(pass, bundle->expert));
    const size_t cols = pass->shape->cols, block_bytes = operand_bytes(operand);
    const size_t pair = pass->first_pair + ws->plan.pairs[bundle->first + nth].index;
    const float *x = pass->span->x + pair / pass->span->top_k * cols;
    uint8_t *to = ws->hidden + bundle->first * pass->input_bytes + nth * block_bytes;
    const int32_t *order = projection_of(pass, bundle->expert)->order;
    _Alignas(CACHE_LINE) float reordered[ENCODED_STEPS * STEP];
    _Alignas(CACHE_LINE) uint8_t blocks[sizeof(float[ENCODED_STEPS][STEP])];

    for (size_t left = 0; left < cols; left += (size_t)ENCODED_STEPS * STEP) {
        size_t values = min_size(cols - left, (size_t)ENCODED_STEPS * STEP);
        for (size_t i = 0; order && i < values; i++)
            reordered[i] = x[order[left + i]];
        encode_padded(ws->isa, operand, order ? reordered : x + left, values, blocks);
        for (size_t s = 0; s * STEP < values; s++, to += bundle->count * block_bytes)
            memcpy(to, blocks + s * block_bytes, block_bytes);
    }
}

/* Encodes a claim's part of the plan's pairs. */
static void encode_claim(void *context, UNUSED struct seat seat, struct claim claim)
{
    const struct pass *pass = context;
    const struct bundle *bundle = pass->ws->plan.bundles;
    const size_t first = item_at(claim.from, pass->pairs), end = item_at(claim.to, pass->pairs);

    for (size_t i = first; i < end; i++) {
        while (i >= bundle->first + bundle->count)
            bundle++;
        encode_input(pass, bundle, i - bundle->first);
    }
}

/* The first weights of a task, or NULL if it has no panels. */
static const uint8_t *weights_of(const struct pass *pass, struct task task)
{
    const struct bundle *bundle = &pass->ws->plan.bundles[task.item];

    return task.panels
               ? matrix_panel(&projection_of(pass, bundle->expert)->matrix, task.first_panel)
               : NULL;
}

/* Multiplies a bundle's encoded inputs by the task's panels, and copies the results into the span's
 * y. A result that is not finite is noted as an overflow. `then` is the thread's likely next task.
 */
static void multiply(const struct pass *pass, struct seat seat, struct task task, struct task then)
{
    const struct workspace *ws = pass->ws;
    const struct bundle *bundle = &ws->plan.bundles[task.item];
    const struct matrix *m = &projection_of(pass, bundle->expert)->matrix;
    float *sums = ws->scratch[seat.number].up;

    matmul_warm(weights_of(pass, task), m->panel_bytes);
    matmul(&(struct matmul){
        .matrix = m,
        .kernel = isa_kernel(ws->isa, m->format),
        .first_panel = task.first_panel,
        .panels = task.panels,
        .x = ws->hidden + bundle->first * pass->input_bytes,
        .tokens = bundle->count,
        .sums = sums,
        .next = weights_of(pass, then),
        .pauses = pass->pauses ? &seat : NULL,
    });
    for (size_t t = 0; t < bundle->count; t++) {
        size_t pair = pass->first_pair + ws->plan.pairs[bundle->first + t].index;
        if (!write_panels(ws->isa, pass->span->y + pair * m->rows, m->rows, task,
                          sums + t * PANEL_ROWS, bundle->count))
            note_overflow(pass->span, pair / pass->span->top_k);
    }
}

static void multiply_claim(void *context, struct seat seat, struct claim claim)
{
    const struct pass *pass = context;
    struct tasks tasks = schedule_tasks(&pass->ws->schedule, claim);

    for (struct task task; next_task(&tasks, &task);)
        multiply(pass, seat, task, following_task(&tasks));
}

/* Plans, encodes and multiplies all of a span's pairs, in the fewest equal passes that fit. */
static void run_passes(void *context)
{
    struct pass *pass = context;
    const struct workspace *ws = pass->ws;
    const size_t pairs = pass->span->tokens * pass->span->top_k;
    const size_t most = min_size(ws->limit.pairs, ws->hidden_bytes / pass->input_bytes);

    for (; pass->first_pair < pairs; pass->first_pair += pass->pairs) {
        pass->pairs = even_share(pairs - pass->first_pair, most);
        plan_pass(pass);

        const size_t encoding = pass->pairs * matrix_steps(pass->shape) * ENCODE_COST;
        const size_t claims =
            min_size(claims_for(encoding, team_job_threads(ws->team)), pass->pairs);
        team_run(ws->team,
                 &(struct phase){.run = encode_claim, .context = pass, .most_claims = claims});
        run_schedule(
            ws, (struct phase){.run = multiply_claim, .context = pass, .pauses = pass->pauses});
    }
}

void product_run(const struct layer *layer, struct workspace *workspace, struct moed_span *span)
{
    const struct matrix *shape = &expert_projection(layer->experts, span->projection)->matrix;
    const size_t cost = matrix_panels(shape) * panel_cost(matrix_steps(shape), 1);
    struct pass pass = {.layer = layer,
                        .ws = workspace,
                        .span = span,
                        .shape = shape,
                        .pauses = workspace_pauses(workspace, span->tokens)};

    pass.input_bytes = most_input_bytes(&pass);
    span->overflow = span->tokens;
    team_work(workspace->team, span->tokens * span->top_k * cost / WORTH_A_THREAD, run_passes,
              &pass);
}
