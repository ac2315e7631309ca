/* product.c - a product has two phases. First the team encodes the inputs, lined up by expert as
 * the kernels read them. Then it multiplies, in tasks of some panels of one expert's matrix. */
#include "experts/run/product.h"

#include <omp.h>
#include <string.h>

#include "base/subnormals.h"
#include "experts/run/matmul.h"
#include "experts/run/workspace.h"

/* Inputs are encoded this many steps at a time, on the stack. */
enum { ENCODED_STEPS = 32 };

/* As many of a span's pairs as fit the workspace, which go through the weights together. In the
 * workspace's plan, a pair's `token` holds the pair's number within the pass. */
struct pass {
    const struct layer *layer;
    struct workspace *ws;
    const struct moed_span *span;
    const struct matrix *shape; /* the first expert's */
    size_t input_bytes; /* the room for one encoded input, of the widest operand that any expert
                           takes */
    size_t first_pair, pairs;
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

/* Groups the pass's pairs into bundles by expert, and cuts their matrices into tasks. */
static void plan_pass(const struct pass *pass)
{
    struct workspace *ws = pass->ws;
    const int32_t *experts = pass->span->experts;
    const size_t steps = matrix_steps(pass->shape), panels = matrix_panels(pass->shape);
    size_t cost = 0;

    for (uint32_t i = 0; i < pass->pairs; i++)
        ws->pairs[i] = (struct pair){i, experts ? (uint32_t)experts[pass->first_pair + i] : 0, 1};
    plan_build(&ws->plan, ws->pairs, pass->pairs, pass->layer->rule.experts);

    for (size_t b = 0; b < ws->plan.bundle_count; b++)
        cost += panels * schedule_panel_cost(steps, ws->plan.bundles[b].count);
    schedule_start(&ws->up_tasks, ws->threads, cost);
    for (size_t b = 0; b < ws->plan.bundle_count; b++)
        schedule_add(&ws->up_tasks, b, panels,
                     schedule_panel_cost(steps, ws->plan.bundles[b].count));
}

/* Encodes the input of a bundle's nth pair into the bundle's [step][pair] blocks. It reorders the
 * values first if the expert's matrix is reordered. */
static void encode_input(const struct pass *pass, const struct bundle *bundle, size_t nth)
{
    const struct workspace *ws = pass->ws;
    const enum operand operand = operand_of(ws->isa, projection_of(pass, bundle->expert));
    const size_t cols = pass->shape->cols, block_bytes = operand_bytes(operand);
    const size_t pair = pass->first_pair + ws->plan.pairs[bundle->first + nth].token;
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

/* Encodes the inputs of the plan's pairs from first up to end. */
static void encode_inputs(const struct pass *pass, size_t first, size_t end)
{
    const struct bundle *bundle = pass->ws->plan.bundles;

    for (size_t i = first; i < end; i++) {
        while (i >= bundle->first + bundle->count)
            bundle++;
        encode_input(pass, bundle, i - bundle->first);
    }
}

/* Multiplies a bundle's encoded inputs by the task's panels, with sums as scratch, and copies the
 * results into the span's y. Returns the first token whose result is not finite, or else
 * SIZE_MAX. */
static size_t multiply(const struct pass *pass, struct task task, float *sums)
{
    const struct workspace *ws = pass->ws;
    const struct bundle *bundle = &ws->plan.bundles[task.item];
    const struct matrix *m = &projection_of(pass, bundle->expert)->matrix;
    size_t overflow = SIZE_MAX;

    matmul_warm(matrix_panel(m, task.first_panel), m->panel_bytes);
    matmul(&(struct matmul){
        .matrix = m,
        .kernel = isa_kernel(ws->isa, m->format),
        .first_panel = task.first_panel,
        .panels = task.panels,
        .x = ws->hidden + bundle->first * pass->input_bytes,
        .tokens = bundle->count,
        .sums = sums,
    });
    for (size_t t = 0; t < bundle->count; t++) {
        size_t pair = pass->first_pair + ws->plan.pairs[bundle->first + t].token;
        if (!write_panels(ws->isa, pass->span->y + pair * m->rows, m->rows, task,
                          sums + t * PANEL_ROWS, bundle->count))
            overflow = min_size(overflow, pair / pass->span->top_k);
    }
    return overflow;
}

/* Plans, encodes and multiplies a pass, on the team. Returns the first token whose result is not
 * finite, or else SIZE_MAX. */
static size_t run_pass(const struct pass *pass)
{
    const struct workspace *ws = pass->ws;
    const bool few = pass->pairs * matrix_steps(pass->shape) <= FEW_STEPS;
    size_t overflow = SIZE_MAX;

    plan_pass(pass);
    if (few) {
        uint64_t mode = flush_subnormals();
        encode_inputs(pass, 0, pass->pairs);
        set_float_mode(mode);
    }
#pragma omp parallel num_threads(ws->threads) \
    reduction(min                             \
              : overflow) if (pass->pairs * matrix_bytes(pass->shape) >= WORTH_A_TEAM)
    {
        const size_t thread = (size_t)omp_get_thread_num(), team = (size_t)omp_get_num_threads();
        uint64_t mode = flush_subnormals();

        if (!few) {
            encode_inputs(pass, pass->pairs * thread / team, pass->pairs * (thread + 1) / team);
#pragma omp barrier
        }
#pragma omp for schedule(dynamic) nowait
        for (size_t i = 0; i < ws->up_tasks.count; i++)
            overflow =
                min_size(overflow, multiply(pass, ws->up_tasks.tasks[i], ws->scratch[thread].up));
        set_float_mode(mode);
    }
    return overflow;
}

size_t product_run(const struct layer *layer, struct workspace *workspace,
                   const struct moed_span *span)
{
    const struct matrix *shape = &expert_projection(layer->experts, span->projection)->matrix;
    const size_t pairs = span->tokens * span->top_k;
    struct pass pass = {.layer = layer, .ws = workspace, .span = span, .shape = shape};
    pass.input_bytes = most_input_bytes(&pass);
    size_t most = min_size(workspace->limit.pairs, workspace->hidden_bytes / pass.input_bytes);
    size_t overflow = span->tokens;

    for (; pass.first_pair < pairs; pass.first_pair += pass.pairs) {
        pass.pairs = even_share(pairs - pass.first_pair, most);
        overflow = min_size(overflow, run_pass(&pass));
    }
    return overflow;
}
