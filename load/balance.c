#include "load/balance.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "experts/moed.h"
#include "load/zipf.h"

const double capacity_factors[CAPACITY_FACTORS] = {1, 1.25, 2};

enum status expert_load_start(struct expert_load *load, const struct target_layer *layer,
                              struct error *err)
{
    *load = (struct expert_load){.layer = layer,
                                 .expert_tokens = calloc(layer->experts, sizeof(uint64_t))};
    return load->expert_tokens ? OK : fail(err, ERR_MEMORY, "no memory for the experts' counts");
}

/* How many of the assignments in counts[experts] are over the cap that a capacity factor sets. */
static uint64_t dropped(const uint64_t *counts, unsigned experts, uint64_t assignments,
                        double factor)
{
    uint64_t capacity = (uint64_t)ceil(factor * (double)assignments / experts), excess = 0;

    for (unsigned e = 0; e < experts; e++)
        excess += counts[e] > capacity ? counts[e] - capacity : 0;
    return excess;
}

void expert_load_add(struct expert_load *load, const int32_t *experts, size_t tokens)
{
    const struct target_layer *layer = load->layer;
    size_t assignments = tokens * layer->top_k;
    uint64_t counts[MOED_MAX_EXPERTS];

    memset(counts, 0, layer->experts * sizeof *counts);
    for (size_t i = 0; i < assignments; i++) {
        counts[experts[i]]++;
        load->expert_tokens[experts[i]]++;
    }
    for (size_t f = 0; f < CAPACITY_FACTORS; f++)
        load->dropped_in_requests[f] +=
            dropped(counts, layer->experts, assignments, capacity_factors[f]);
}

unsigned hottest_expert(const uint64_t *expert_tokens, unsigned experts)
{
    unsigned hottest = 0;

    for (unsigned e = 1; e < experts; e++)
        if (expert_tokens[e] > expert_tokens[hottest])
            hottest = e;
    return hottest;
}

struct balance balance_of(const struct expert_load *load)
{
    const uint64_t *counts = load->expert_tokens;
    unsigned experts = load->layer->experts;
    struct balance b = {.hottest = hottest_expert(counts, experts)};

    for (unsigned e = 0; e < experts; e++) {
        b.assignments += counts[e];
        b.idle += counts[e] == 0;
    }
    double total = b.assignments ? (double)b.assignments : NAN;
    for (unsigned e = 0; e < experts; e++)
        b.entropy_bits += (double)counts[e] / total * log2(total / fmax((double)counts[e], 1));
    b.imbalance = (double)counts[b.hottest] * experts / total;
    b.skew = b.assignments ? zipf_fit(counts, experts, load->layer->top_k) : NAN;
    for (size_t f = 0; f < CAPACITY_FACTORS; f++) {
        b.dropped_in_run[f] =
            (double)dropped(counts, experts, b.assignments, capacity_factors[f]) / total;
        b.dropped_in_requests[f] = (double)load->dropped_in_requests[f] / total;
    }
    return b;
}
