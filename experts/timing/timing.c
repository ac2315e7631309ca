#include "experts/timing/timing.h"

#include <math.h>
#include <stdlib.h>

#include "base/arena.h"
#include "base/clock.h"
#include "experts/run/block.h"
#include "experts/run/workspace.h"
#include "experts/storage/normal.h"

enum { FEWEST_RUNS = 3, MOST_RUNS = 2000 };

/* A machine's bandwidth and peak drift, so they are measured again after this many seconds. */
static const double LIMIT_INTERVAL = 0.1;

/* What is recorded for each run: the members of struct timing, in order. */
enum { SECONDS, MEMORY, ARITHMETIC, BANDWIDTH, PEAK, FIGURES };

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median of the values (the upper one, of an even count), which are left sorted. */
static double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, ascending);
    return values[count / 2];
}

/* Fills x with normally distributed tokens, which differ for each run and batch size. With
 * same_experts, all of a batch's tokens are equal. */
static void draw_tokens(const struct timing_setup *setup, size_t run, size_t tokens, size_t d_model,
                        float *x)
{
#pragma omp parallel for num_threads(team_threads(setup->workspace->team))
    for (size_t token = 0; token < tokens; token++)
        normal_row(tokens * MOST_RUNS + run, setup->same_experts ? 0 : token, d_model,
                   x + token * d_model);
}

/* Gives each of the span's tokens top_k different random experts, of equal weight. Each expert in
 * turn is taken with the probability (experts still wanted) / (experts still left), which makes
 * every set equally likely. With same_experts, all tokens get the same set. */
static void draw_routing(const struct timing_setup *setup, size_t run, unsigned experts,
                         struct moed_span *span)
{
#pragma omp parallel for num_threads(team_threads(setup->workspace->team))
    for (size_t token = 0; token < span->tokens; token++) {
        size_t pair = token * span->top_k, end = pair + span->top_k;
        float draws[MAX_EXPERTS];

        normal_row(~run, setup->same_experts ? 0 : token, experts, draws);
        for (unsigned e = 0; pair < end; e++) {
            double uniform = erfc(draws[e] / M_SQRT2) / 2;
            if (uniform * (experts - e) <= (double)(end - pair)) {
                span->experts[pair] = (int32_t)e;
                span->weights[pair++] = 1.0F / (float)span->top_k;
            }
        }
    }
}

/* Counts the work of the batch that plan describes: the bytes of weights that it must read (the
 * router's, and each used expert's once), and the experts' operations, at two for each
 * multiply-add. */
static void count_work(const struct layer *layer, const struct plan *plan, double *bytes,
                       double *operations)
{
    *bytes = (double)matrix_bytes(&layer->router.matrix);
    *operations = 0;
    for (size_t b = 0; b < plan->bundle_count; b++) {
        const struct bundle *bundle = &plan->bundles[b];
        const struct expert *expert = layer_expert(layer, bundle->expert);
        const struct matrix *all[] = {&expert->gate.matrix, &expert->up.matrix,
                                      &expert->down.matrix};

        for (size_t i = 0; i < COUNT_OF(all); i++) {
            if (b == 0 || bundle[-1].expert != bundle->expert)
                *bytes += (double)matrix_bytes(all[i]);
            *operations += 2.0 * bundle->count * (double)(all[i]->rows * all[i]->cols);
        }
    }
}

struct rates {
    double bandwidth, peak;
};

/* Measures the memory bandwidth, and the peak arithmetic of the layer's kernel. Measuring the
 * bandwidth also empties the caches. */
static struct rates measure_rates(const struct timing_setup *setup, const struct layer *layer)
{
    const struct workspace *ws = setup->workspace;
    double peak = hardware_peak(isa_kernel(ws->isa, layer->experts->up.matrix.format),
                                team_threads(ws->team));

    return (struct rates){probe_bandwidth(setup->probe), peak};
}

/* The span, fitted to a layer: it gets the layer's top_k, and its x as the router's input too. If
 * the layer's experts are latent, they run alone. If they run alone, or the layer routes by token
 * id, the span is marked as routed, so that the caller draws its experts. */
static struct moed_span span_for(const struct layer *layer, struct moed_span span)
{
    span.top_k = layer->rule.top_k;
    span.router_x = span.x;
    if (has_matrix(&layer->latent_in))
        span.operation = MOED_EXPERTS;
    span.routed = span.operation == MOED_EXPERTS || layer->token_experts;
    return span;
}

/* Runs batches of random tokens through the layers in turn until the time is up (FEWEST_RUNS to
 * MOST_RUNS of them), records the figures of each, and returns the number of runs. The hardware's
 * rates are measured again between runs; for a model that could stay in the caches, before every
 * run, which evicts it. */
static size_t collect(const struct timing_setup *setup, struct moed_span asked, float *x,
                      double figures[FIGURES][MOST_RUNS])
{
    const struct model *model = setup->model;
    struct workspace *ws = setup->workspace;
    bool fits_cache = model->layout.bytes < hardware_cache_bound(team_threads(ws->team));
    struct rates latest = measure_rates(setup, model->layers), best = latest;
    double began = clock_now(), measured = 0;
    size_t run = 0;

    for (; run < FEWEST_RUNS || (run < MOST_RUNS && clock_now() - began < setup->seconds); run++) {
        const struct layer *layer = &model->layers[run % model->layer_count];
        struct moed_span span = span_for(layer, asked);
        double bytes, operations;

        /* Use the better of the last two measurements, since an interruption only lowers a rate. */
        if (run == 0 || fits_cache || clock_now() - measured > LIMIT_INTERVAL) {
            struct rates before = latest;
            latest = measure_rates(setup, layer);
            best = (struct rates){fmax(before.bandwidth, latest.bandwidth),
                                  fmax(before.peak, latest.peak)};
            measured = clock_now();
        }
        draw_tokens(setup, run, span.tokens, layer->d_model, x);
        if (span.routed)
            draw_routing(setup, run, layer->rule.experts, &span);
        double start = clock_now();
        block_run(layer, ws, &span, 1);
        figures[SECONDS][run] = clock_now() - start;

        count_work(layer, &ws->plan, &bytes, &operations);
        figures[MEMORY][run] = bytes / best.bandwidth;
        figures[ARITHMETIC][run] = operations / best.peak;
        figures[BANDWIDTH][run] = best.bandwidth;
        figures[PEAK][run] = best.peak;
    }
    return run;
}

/* The largest d_model of the model's layers. */
static size_t widest_token(const struct model *model)
{
    size_t widest = 0;

    for (size_t i = 0; i < model->layer_count; i++)
        widest = max_size(widest, model->layers[i].d_model);
    return widest;
}

enum status time_batches(const struct timing_setup *setup, size_t tokens, struct timing *timing,
                         struct error *err)
{
    static const struct moed_activation silu = {.function = MOED_SWISH, .beta = 1};
    const bool experts_only = setup->model->checkpoint->experts_only;
    size_t values = tokens * widest_token(setup->model);
    size_t pairs = workspace_limit(setup->workspace).pairs;
    struct arena arena = {0};
    double(*figures)[MOST_RUNS] = arena_alloc(&arena, FIGURES, sizeof *figures);
    float *x = arena_alloc(&arena, values, sizeof *x);
    struct moed_span span = {
        .operation = experts_only ? MOED_EXPERTS : MOED_FORWARD,
        .activation = experts_only ? &silu : NULL,
        .tokens = tokens,
        .x = x,
        .y = x,
        .experts = arena_alloc(&arena, pairs, sizeof *span.experts),
        .weights = arena_alloc(&arena, pairs, sizeof *span.weights),
    };
    bool allocated = figures && x && span.experts && span.weights;

    if (allocated) {
        size_t runs = collect(setup, span, x, figures);
        *timing = (struct timing){median(figures[SECONDS], runs), median(figures[MEMORY], runs),
                                  median(figures[ARITHMETIC], runs),
                                  median(figures[BANDWIDTH], runs), median(figures[PEAK], runs)};
    }
    arena_release(&arena);
    return allocated ? OK : fail(err, ERR_MEMORY, "no memory for a batch of %zu tokens", tokens);
}
