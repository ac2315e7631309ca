#include "load/tally.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "load/zipf.h"
#include "router/router.h"

const double capacity_factors[CAPACITY_FACTORS] = {1, 1.25, 2};

enum status tally_start(struct tally *tally, const struct target *target, double rate,
                        struct error *err)
{
    *tally = (struct tally){.target = target, .rate = rate};
    tally->layers = calloc(target->layer_count, sizeof *tally->layers);
    for (size_t i = 0; i < target->layer_count; i++)
        if (!tally->layers ||
            !(tally->layers[i].expert_tokens = calloc(target->layers[i].experts, sizeof(uint64_t))))
            return fail(err, ERR_MEMORY, "no memory for the experts' counts");
    return OK;
}

void tally_release(struct tally *tally)
{
    for (size_t i = 0; tally->layers && i < tally->target->layer_count; i++)
        free(tally->layers[i].expert_tokens);
    free(tally->layers);
    free(tally->latencies_ms);
}

static uint64_t dropped(const uint64_t *load, unsigned experts, uint64_t assignments, double factor)
{
    uint64_t capacity = (uint64_t)ceil(factor * (double)assignments / experts), excess = 0;

    for (unsigned e = 0; e < experts; e++)
        excess += load[e] > capacity ? load[e] - capacity : 0;
    return excess;
}

static void add_routing(struct tally *tally, const struct answer *answer)
{
    const struct target_layer *layer = &tally->target->layers[answer->layer];
    struct layer_tally *sums = &tally->layers[answer->layer];
    size_t assignments = (size_t)tally->target->options->tokens * layer->top_k;
    uint64_t load[MAX_EXPERTS];

    memset(load, 0, layer->experts * sizeof *load);
    for (size_t i = 0; i < assignments; i++) {
        load[answer->experts[i]]++;
        sums->expert_tokens[answer->experts[i]]++;
    }
    for (size_t f = 0; f < CAPACITY_FACTORS; f++)
        sums->dropped_in_requests[f] +=
            dropped(load, layer->experts, assignments, capacity_factors[f]);
}

enum status tally_add(struct tally *tally, const struct answer *answer, struct error *err)
{
    if (tally->answered == tally->latency_room) {
        size_t room = max_size(4096, 2 * tally->latency_room);
        float *grown = reallocarray(tally->latencies_ms, room, sizeof *grown);
        if (!grown)
            return fail(err, ERR_MEMORY, "no memory for %zu latencies", room);
        tally->latencies_ms = grown;
        tally->latency_room = room;
    }
    tally->latencies_ms[tally->answered++] = (float)answer->latency_ms;
    tally->latency_ms += answer->latency_ms;
    tally->queue_ms += answer->queue_ms;
    tally->compute_ms += answer->compute_ms;
    add_routing(tally, answer);
    return OK;
}

static int smaller_first(const void *a, const void *b)
{
    float x = *(const float *)a, y = *(const float *)b;
    return (x > y) - (x < y);
}

void tally_finish(struct tally *tally)
{
    if (tally->answered)
        qsort(tally->latencies_ms, tally->answered, sizeof(float), smaller_first);
}

double tally_percentile(const struct tally *tally, unsigned percent)
{
    size_t rank = divide_up(tally->answered * percent, 100);
    return rank ? tally->latencies_ms[rank - 1] : NAN;
}

bool tally_meets(const struct tally *tally, double p99_ms)
{
    size_t offered = tally->answered + tally->refused + tally->failed + tally->unsent;
    size_t rank = divide_up(offered * 99, 100);
    return rank > 0 && rank <= tally->answered && tally->latencies_ms[rank - 1] <= p99_ms;
}

struct balance tally_balance(const struct tally *tally, size_t layer)
{
    const struct layer_tally *sums = &tally->layers[layer];
    const uint64_t *load = sums->expert_tokens;
    unsigned experts = tally->target->layers[layer].experts;
    struct balance b = {0};

    for (unsigned e = 0; e < experts; e++) {
        b.assignments += load[e];
        b.idle += load[e] == 0;
        b.hottest = load[e] > load[b.hottest] ? e : b.hottest;
    }
    double total = b.assignments ? (double)b.assignments : NAN;
    for (unsigned e = 0; e < experts; e++)
        b.entropy_bits += (double)load[e] / total * log2(total / fmax((double)load[e], 1));
    b.imbalance = (double)load[b.hottest] * experts / total;
    b.skew = b.assignments ? zipf_fit(load, experts, tally->target->layers[layer].top_k) : NAN;
    for (size_t f = 0; f < CAPACITY_FACTORS; f++) {
        b.dropped_in_run[f] =
            (double)dropped(load, experts, b.assignments, capacity_factors[f]) / total;
        b.dropped_in_requests[f] = (double)sums->dropped_in_requests[f] / total;
    }
    return b;
}
