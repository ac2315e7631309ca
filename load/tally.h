/* tally.h - what one run saw, and the figures that follow from it. */
#pragma once

#include <stdint.h>

#include "load/target.h"

/* With a capacity factor f, an expert accepts f times an even share, rounded up, and drops the
 * rest. moed drops nothing; these say what a system with fixed capacity would lose. */
enum { CAPACITY_FACTORS = 3 };
extern const double capacity_factors[CAPACITY_FACTORS];

struct layer_tally {
    uint64_t *expert_tokens; /* [experts] */
    uint64_t dropped_in_requests[CAPACITY_FACTORS];
};

struct answer {
    size_t layer;           /* a place in target->layers */
    const int32_t *experts; /* [tokens][top_k], in range */
    double latency_ms, queue_ms, compute_ms;
};

struct tally {
    const struct target *target;
    double rate; /* as offered */
    double seconds, cpu_seconds;
    bool cut_short;

    size_t answered, refused, failed;
    size_t unsent; /* due before the end, but no connection came free in time */
    struct error first_failure;

    float *latencies_ms; /* [answered]; in order once finished */
    size_t latency_room;
    double latency_ms, queue_ms, compute_ms; /* sums */
    struct layer_tally *layers;              /* one for each of the target's */
};

MUST_CHECK enum status tally_start(struct tally *tally, const struct target *target, double rate,
                                   struct error *err);
MUST_CHECK enum status tally_add(struct tally *tally, const struct answer *answer,
                                 struct error *err);
void tally_finish(struct tally *tally);
void tally_release(struct tally *tally);

/* The least latency that so many percent of the answered requests met. NaN if there are none. */
double tally_percentile(const struct tally *tally, unsigned percent);

/* Whether 99% of all requests were answered in time: one refused or never sent counts as late. */
bool tally_meets(const struct tally *tally, double p99_ms);

static inline double tally_requests_per_second(const struct tally *tally)
{
    return (double)tally->answered / tally->seconds;
}

static inline double tally_tokens_per_second(const struct tally *tally)
{
    return tally_requests_per_second(tally) * tally->target->options->tokens;
}

/* How one layer's assignments fell on its experts. Without any, the ratios are NaN. */
struct balance {
    uint64_t assignments;
    unsigned hottest, idle;
    double imbalance; /* max / mean */
    double entropy_bits;
    double skew;
    double dropped_in_run[CAPACITY_FACTORS];      /* shares, were the whole run one batch */
    double dropped_in_requests[CAPACITY_FACTORS]; /* and were each request one */
};

struct balance tally_balance(const struct tally *tally, size_t layer);
