#include "server/work/stats.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/compiler.h"

// clang-format off
/* These bounds are close enough together for a percentile interpolated between them to be
 * useful. */
static const double second_bounds[] = {
    1e-5, 1.5e-5, 2e-5, 3e-5, 5e-5, 7e-5,
    1e-4, 1.5e-4, 2e-4, 3e-4, 5e-4, 7e-4,
    1e-3, 1.5e-3, 2e-3, 3e-3, 5e-3, 7e-3,
    0.01, 0.015,  0.02, 0.03, 0.05, 0.07,
    0.1,  0.15,   0.2,  0.3,  0.5,  0.7,
    1,    1.5,    2,    3,    5,    7,
    10,   15,     20,   30,   50,   70,
};
// clang-format on
static const double size_bounds[] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096};

_Static_assert(COUNT_OF(second_bounds) <= MAX_BOUNDS, "a histogram must hold its buckets");

/* Counts a value in its bucket, and adds it to the sum. Any thread may call this. */
static void histogram_add(struct histogram *histogram, double value)
{
    size_t bucket = 0;

    while (bucket < histogram->bound_count && value > histogram->bounds[bucket])
        bucket++;
    histogram->counts[bucket]++;

    double sum = histogram->sum;
    while (!atomic_compare_exchange_weak(&histogram->sum, &sum, sum + value))
        continue;
}

struct histogram_reading histogram_read(const struct histogram *histogram)
{
    struct histogram_reading reading = {.sum = histogram->sum};

    for (size_t i = 0; i <= histogram->bound_count; i++) {
        reading.counts[i] = histogram->counts[i];
        reading.count += reading.counts[i];
    }
    return reading;
}

struct stats *stats_create(const struct moed_model_info *model)
{
    struct stats *stats = calloc(1, sizeof *stats + model->layer_count * sizeof *stats->layers);

    if (!stats)
        return NULL;
    stats->model = model;
    stats->started = clock_now();
    stats->latency_seconds = stats->queue_seconds = stats->batch_seconds =
        (struct histogram){.bounds = second_bounds, .bound_count = COUNT_OF(second_bounds)};
    stats->batch_tokens = stats->batch_requests =
        (struct histogram){.bounds = size_bounds, .bound_count = COUNT_OF(size_bounds)};

    for (size_t i = 0; i < model->layer_count; i++) {
        struct layer_stats *layer = &stats->layers[i];
        layer->expert_tokens = calloc(model->layers[i].experts, sizeof *layer->expert_tokens);
        if (!layer->expert_tokens) {
            stats_destroy(stats);
            return NULL;
        }
    }
    return stats;
}

void stats_destroy(struct stats *stats)
{
    for (size_t i = 0; stats && i < stats->model->layer_count; i++)
        free(stats->layers[i].expert_tokens);
    free(stats);
}

void stats_count_forward(struct stats *stats, const struct moed_layer_info *layer,
                         const struct moed_span *span, double seconds, double queue_seconds)
{
    struct layer_stats *counts = &stats->layers[layer - stats->model->layers];

    counts->tokens += span->tokens;
    for (size_t i = 0; i < span->tokens * span->top_k; i++)
        counts->expert_tokens[span->experts[i]]++;
    histogram_add(&stats->latency_seconds, seconds);
    histogram_add(&stats->queue_seconds, queue_seconds);
}

void stats_count_batch(struct stats *stats, const struct moed_span *spans, size_t span_count,
                       double seconds)
{
    size_t tokens = 0;

    for (size_t i = 0; i < span_count; i++)
        tokens += spans[i].tokens;
    histogram_add(&stats->batch_tokens, (double)tokens);
    histogram_add(&stats->batch_requests, (double)span_count);
    histogram_add(&stats->batch_seconds, seconds);
}
