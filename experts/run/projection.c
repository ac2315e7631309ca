#include "experts/run/projection.h"

#include <math.h>
#include <string.h>

#include "experts/run/matmul.h"

static const uint8_t *panel_at(const struct projection *projection, size_t panel)
{
    return matrix_panel(&projection->matrix, panel);
}

/* The matmul for a task's panels of a projection. The caller still has to set its inputs. */
static struct matmul job_for(const struct worker *worker, const struct projection *projection,
                             struct task task, size_t tokens, float *sums)
{
    return (struct matmul){
        .matrix = &projection->matrix,
        .kernel = isa_kernel(worker->ws->isa, projection->matrix.format),
        .first_panel = task.first_panel,
        .panels = task.panels,
        .tokens = tokens,
        .sums = sums,
        .pauses = worker->pauses ? &worker->seat : NULL,
    };
}

/* A token's blocks in an operand. f32 needs no encoding, so it is read where the caller has it. */
static ALWAYS_INLINE const uint8_t *blocks_of(const struct workspace *ws, enum operand operand,
                                              size_t token, size_t cols)
{
    if (operand == OPERAND_F32)
        return (const uint8_t *)token_values(ws, token, cols);
    return ws->inputs[operand] + token * divide_up(cols, STEP) * operand_bytes(operand);
}

/* Copies the pairs' tokens into the thread's scratch, as [step][token] blocks. An f32 token's last
 * block is filled up with zeros. */
static ALWAYS_INLINE void gather_blocks(const struct worker *worker, enum operand operand,
                                        const struct pair *pairs, size_t count, size_t block_bytes)
{
    size_t cols = worker->layer->d_model, tail = operand == OPERAND_F32 ? cols % STEP : 0;
    size_t whole = divide_up(cols - tail, STEP);

    for (size_t t = 0; t < count; t++) {
        size_t following = pairs[min_size(t + 1, count - 1)].token;
        const uint8_t *from = blocks_of(worker->ws, operand, pairs[t].token, cols);
        const uint8_t *next = blocks_of(worker->ws, operand, following, cols);
        uint8_t *to = worker->scratch->gathered + t * block_bytes;

        for (size_t at = 0; at < whole * block_bytes;
             at += block_bytes, to += count * block_bytes) {
            __builtin_prefetch(next + at);
            memcpy(to, from + at, block_bytes);
        }
        if (tail)
            memcpy(memset(to, 0, block_bytes), from + whole * block_bytes, tail * sizeof(float));
    }
}

/* Prefetches a token's floats, in steps that are step_stride floats apart. The CPU cannot foresee
 * reads in a random order. */
static ALWAYS_INLINE void prefetch_token(const float *values, size_t cols, size_t step_stride)
{
    for (size_t s = 0; s < cols / STEP; s++) {
        __builtin_prefetch(values + s * step_stride);
        __builtin_prefetch(values + s * step_stride + STEP / 2);
    }
}

/* Encodes the input of a job whose matrix is reordered, so that column c gets value order[c].
 * Returns the [step][token] blocks, which replace whatever the thread had gathered. Token t's
 * values begin at starts[t], in steps that are step_stride floats apart. */
static const uint8_t *gather_reordered(const struct worker *worker, const struct matmul *job,
                                       const int32_t *order, const float *const *starts,
                                       uint32_t step_stride)
{
    enum { AT_ONCE = 32 }; /* steps, whose offsets and values fit L1 beside one token */
    const enum operand operand = job->kernel->operand;
    const size_t block_bytes = operand_bytes(operand), cols = job->matrix->cols;
    _Alignas(CACHE_LINE) float values[AT_ONCE * STEP], blocks[AT_ONCE * STEP];
    uint32_t offsets[AT_ONCE * STEP];

    worker->scratch->gathered_pairs = NULL;
    for (size_t left = 0; left < cols; left += COUNT_OF(values)) {
        const size_t count = min_size(COUNT_OF(values), cols - left),
                     steps = divide_up(count, STEP);
        uint8_t *to = worker->scratch->gathered + left / STEP * job->tokens * block_bytes;

#pragma omp simd
        for (size_t i = 0; i < count; i++)
            offsets[i] =
                (uint32_t)order[left + i] / STEP * step_stride + (uint32_t)order[left + i] % STEP;
        memset(values + count, 0, (steps * STEP - count) * sizeof *values);
        for (size_t t = 0; t < job->tokens; t++) {
            const float *token = starts[t];

            prefetch_token(starts[min_size(t + 1, job->tokens - 1)], cols, step_stride);
#pragma GCC unroll 8
            for (size_t i = 0; i < count; i++)
                memcpy(&values[i], &token[offsets[i]], sizeof *values);
            worker->ws->isa->ops->encode(operand, values, steps, blocks);
            for (size_t s = 0; s < steps; s++)
                for (size_t at = 0; at < block_bytes; at += 16) /* which divides every size */
                    memcpy(to + (s * job->tokens + t) * block_bytes + at,
                           (uint8_t *)blocks + s * block_bytes + at, 16);
        }
    }
    return worker->scratch->gathered;
}

/* Whether the thread's scratch already holds these pairs' tokens as the job needs them. Gate and up
 * have an order each, but the two are mostly equal, since both come from the same inputs. */
static bool is_gathered(const struct worker *worker, const struct matmul *job,
                        const struct pair *pairs, const int32_t *order)
{
    const struct scratch *scratch = worker->scratch;

    if (scratch->gathered_pairs != pairs || scratch->gathered_operand != job->kernel->operand ||
        scratch->gathered_batch != worker->ws->batches)
        return false;
    return order == scratch->gathered_order ||
           (order && scratch->gathered_order &&
            memcmp(order, scratch->gathered_order, job->matrix->cols * sizeof *order) == 0);
}

/* Lines up the pairs' tokens in the thread's scratch as the job's input, [step][token] blocks, and
 * returns it. A reordered projection gets their values in its own order. */
static const uint8_t *gather(const struct worker *worker, const struct projection *projection,
                             const struct matmul *job, const struct pair *pairs)
{
    struct scratch *scratch = worker->scratch;
    const enum operand operand = job->kernel->operand;
    const int32_t *order = projection->reordered ? projection->order : NULL;

    if (is_gathered(worker, job, pairs, order))
        return scratch->gathered;
    if (order) {
        const float *starts[BUNDLE_TOKENS];
        for (size_t t = 0; t < job->tokens; t++)
            starts[t] = token_values(worker->ws, pairs[t].token, worker->layer->d_model);
        gather_reordered(worker, job, order, starts, STEP);
    } else if (operand == OPERAND_F32) { /* a constant size turns each copy into a few moves */
        gather_blocks(worker, operand, pairs, job->tokens, operand_bytes(OPERAND_F32));
    } else if (operand == OPERAND_BF16) {
        gather_blocks(worker, operand, pairs, job->tokens, operand_bytes(OPERAND_BF16));
    } else {
        gather_blocks(worker, operand, pairs, job->tokens, operand_bytes(OPERAND_I8));
    }
    scratch->gathered_pairs = pairs;
    scratch->gathered_operand = operand;
    scratch->gathered_order = order;
    scratch->gathered_batch = worker->ws->batches;
    return scratch->gathered;
}

/* sums = sums * the pair's weight * the projection's scale + its bias. Any may be absent. */
static void adjust(const struct matmul *job, const struct pair *weights,
                   const struct projection *projection)
{
    static const float no_bias[PANEL_ROWS];
    const float *bias = projection->bias, scale = projection->scale ? *projection->scale : 1;
    float *sums = job->sums;

    for (size_t p = 0; (weights || bias || scale != 1) && p < job->panels; p++) {
        const float *offsets = bias ? bias + (job->first_panel + p) * PANEL_ROWS : no_bias;
        for (size_t t = 0; t < job->tokens; t++, sums += PANEL_ROWS) {
            float weight = weights ? weights[t].weight * scale : scale;
#pragma omp simd
            for (size_t i = 0; i < PANEL_ROWS; i++)
                sums[i] = sums[i] * weight + offsets[i];
        }
    }
}

/* Multiplies the pairs' tokens by the job's panels, and applies the scale and the bias. If
 * weighted, the routing weights count as scaling the tokens; since a matrix is linear, they are
 * applied to its outputs. */
static void project_inputs(const struct worker *worker, const struct projection *projection,
                           struct matmul *job, const struct pair *pairs, bool weighted)
{
    job->x = gather(worker, projection, job, pairs);
    matmul(job);
    adjust(job, weighted ? pairs : NULL, projection);
}

/* Lines up count tokens' router_x, from first on, as [step][token] blocks of f32 in the thread's
 * scratch, and returns those. Each token is divided by its root mean square and by the square root
 * of d_model, and multiplied by router_norm. A token whose experts are given gets zeros. */
static const uint8_t *gather_normalized(const struct worker *worker, size_t first, size_t count)
{
    const struct layer *layer = worker->layer;
    const size_t cols = layer->d_model;
    float *blocks = (void *)worker->scratch->gathered;

    worker->scratch->gathered_pairs = NULL;
    memset(blocks, 0, round_up(cols, STEP) * count * sizeof *blocks);
    for (size_t t = 0; t < count; t++) {
        struct place place = worker->ws->places[first + t];
        if (place.span->routed)
            continue;
        const float *x = place.span->router_x + place.index * cols;
        double squares = 0;

#pragma omp simd reduction(+ : squares)
        for (size_t i = 0; i < cols; i++)
            squares += (double)x[i] * x[i];
        float factor = (float)(1 / sqrt(squares + (double)cols * layer->router_norm_epsilon));
        for (size_t left = 0; left < cols; left += STEP)
            for (size_t i = 0; i < min_size(STEP, cols - left); i++)
                blocks[left * count + t * STEP + i] =
                    x[left + i] * factor * layer->router_norm[left + i];
    }
    return worker->scratch->gathered;
}

void project_logits(const struct worker *worker, const struct projection *projection, size_t first,
                    size_t count, struct task task, float *logits)
{
    struct matmul job = job_for(worker, projection, task, count, worker->scratch->up);
    size_t row_panels = matrix_panels(&projection->matrix);
    const enum format_id format = projection->matrix.format;

    job.kernel = isa_kernel(isa_for_f32_tokens(worker->ws->isa, format), format);
    job.x = worker->layer->router_norm
                ? gather_normalized(worker, first, count)
                : gather(worker, projection, &job, worker->ws->in_order + first);
    matmul(&job);
    adjust(&job, NULL, projection);
    for (size_t t = 0; t < count; t++)
        for (size_t p = 0; p < task.panels; p++)
            memcpy(logits + ((first + t) * row_panels + task.first_panel + p) * PANEL_ROWS,
                   job.sums + (p * count + t) * PANEL_ROWS, WORD_PLANE);
}

/* Zeroes the hidden values past the last row of up. They meet the padding of down, which may hold
 * any weights. */
static void clear_padding(float *last_panel, size_t tokens, size_t rows)
{
    size_t used = rows % PANEL_ROWS;

    for (size_t t = 0; used && t < tokens; t++)
        memset(last_panel + t * PANEL_ROWS + used, 0, (PANEL_ROWS - used) * sizeof(float));
}

static const struct expert *expert_of(const struct worker *worker, struct task task)
{
    return layer_expert(worker->layer, worker->ws->plan.bundles[task.item].expert);
}

/* The first weights that project_up reads for a task. */
static const uint8_t *first_up_weights(const struct worker *worker, struct task task)
{
    const struct expert *expert = expert_of(worker, task);

    return panel_at(has_matrix(&expert->gate) ? &expert->gate : &expert->up, task.first_panel);
}

void project_up(const struct worker *worker, struct task task, struct task then)
{
    const struct workspace *ws = worker->ws;
    const struct bundle *bundle = &ws->plan.bundles[task.item];
    const struct expert *expert = expert_of(worker, task);
    const struct pair *pairs = ws->plan.pairs + bundle->first;
    bool routed = expert != &worker->layer->shared;
    bool weighted = routed && worker->layer->weights_scale_input;
    float *gate = has_matrix(&expert->gate) ? worker->scratch->gate : NULL;
    float *up = worker->scratch->up;
    size_t tokens = bundle->count, blocks = task.panels * tokens;

    matmul_warm(first_up_weights(worker, task), expert->up.matrix.panel_bytes);
    if (gate) {
        struct matmul job = job_for(worker, &expert->gate, task, tokens, gate);
        job.next = panel_at(&expert->up, task.first_panel);
        project_inputs(worker, &expert->gate, &job, pairs, weighted);
    }
    struct matmul job = job_for(worker, &expert->up, task, tokens, up);
    job.next = then.panels ? first_up_weights(worker, then) : NULL;
    project_inputs(worker, &expert->up, &job, pairs, weighted);

    ws->isa->ops->activate(routed && worker->activation ? worker->activation : &expert->activation,
                           gate, up, blocks);
    if (task.first_panel + task.panels == matrix_panels(&expert->up.matrix))
        clear_padding(up + (blocks - tokens) * PANEL_ROWS, tokens, expert->up.matrix.rows);

    /* A panel of up's outputs is a step of down's inputs. */
    enum operand operand = hidden_operand(ws->isa, expert);
    uint8_t *hidden = ws->hidden + ws->hidden_offsets[task.item];
    ws->isa->ops->encode(operand, up, blocks,
                         hidden + task.first_panel * tokens * operand_bytes(operand));
}

void project_down(const struct worker *worker, struct task task, struct task then,
                  float *expert_outputs)
{
    const struct bundle *bundle = &worker->ws->plan.bundles[task.item];
    const struct projection *down = &expert_of(worker, task)->down;
    struct matmul job = job_for(worker, down, task, bundle->count, expert_outputs);

    job.x = worker->ws->hidden + worker->ws->hidden_offsets[task.item];
    if (down->reordered) {
        const float *starts[BUNDLE_TOKENS];
        for (size_t t = 0; t < job.tokens; t++)
            starts[t] = (const float *)(const void *)job.x + t * STEP;
        job.x = gather_reordered(worker, &job, down->order, starts, (uint32_t)job.tokens * STEP);
    }
    if (panel_at(down, task.first_panel) != worker->scratch->prefetched)
        matmul_warm(panel_at(down, task.first_panel), down->matrix.panel_bytes);
    if (then.panels)
        job.next = panel_at(&expert_of(worker, then)->down, then.first_panel);
    if (then.panels && then.item != task.item)
        matmul_warm(worker->ws->hidden + worker->ws->hidden_offsets[then.item],
                    worker->ws->plan.bundles[then.item].count *
                        hidden_bytes(worker->ws->isa, expert_of(worker, then)));
    worker->scratch->prefetched = job.next;
    matmul(&job);
    adjust(&job, NULL, down);
}
