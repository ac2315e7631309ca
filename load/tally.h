/* tally.h - what one run saw, and the figures that follow from it.
 *
 * A load tester that times only the replies it gets leaves out the very requests that a stalled
 * daemon hurts most. The field calls that coordinated omission. Here every request that was due
 * has a place in the percentiles:
 *
 *   answered               its latency, from when it was due
 *   timed out, never sent  the time it had waited when moed-load gave up, which is a lower bound
 *   held back by a stall   an estimate of that same wait (see tally_finish)
 *   refused, failed        slower than any other request, since no answer will ever come
 */
#pragma once

#include <stdint.h>

#include "load/histogram.h"
#include "load/target.h"

/* With a capacity factor f, an expert accepts f times an even share of the tokens, rounded up, and
 * drops the rest. moed drops nothing; the report says what a system with such a cap would lose. */
enum { CAPACITY_FACTORS = 3 };
extern const double capacity_factors[CAPACITY_FACTORS];

struct layer_tally {
    uint64_t *expert_tokens;                        /* [experts] */
    uint64_t dropped_in_requests[CAPACITY_FACTORS]; /* if each request were one batch */
};

/* Both times are in milliseconds. */
struct request_wait {
    double due_ms; /* when the request was due, from the start of the run */
    double ms;     /* from then until its reply came, or moed-load gave up */
};

struct answered_request {
    size_t layer;           /* an index into target->layers */
    const int32_t *experts; /* [tokens][top_k], each below the layer's count of experts */
    struct request_wait wait;
    double queue_ms, compute_ms;
};

struct tally {
    const struct target *target;
    double rate; /* requests a second, as offered; 0 is flat out */
    double seconds, cpu_seconds;
    bool cut_short; /* sending ended early: by Ctrl-C, or by a failure that would only repeat */

    /* Counts of requests. */
    size_t answered, refused, failed;
    size_t timed_out; /* these are among the failed too */
    size_t unsent;    /* due before the end, but no connection came free in time */
    size_t held_back; /* an estimate, for a flat-out run: see tally_finish */
    size_t on_time;   /* answered within --p99-ms */
    struct error first_failure;

    struct latency_histogram *answers; /* of the answered requests alone */
    struct latency_histogram *waits; /* of every request but the refused and the failed outright */
    struct request_wait *long_waits; /* in a flat-out run, the waits that may have been stalls */
    size_t long_wait_count, long_wait_room;

    double queue_ms, compute_ms; /* sums over the answered requests */
    struct layer_tally *layers;  /* one for each of target->layers */
};

/* Sets up an empty tally for a run at this rate, and allocates its histograms and its experts'
 * counts. Call tally_release afterwards, whatever the result. */
MUST_CHECK enum status tally_start(struct tally *tally, const struct target *target, double rate,
                                   struct error *err);
void tally_release(struct tally *tally);

/* Counts an answered request: its latency, whether that met --p99-ms, the daemon's queue and
 * compute times, and the experts that its tokens went to. Fails only if memory runs out. */
MUST_CHECK enum status tally_answer(struct tally *tally, const struct answered_request *answer,
                                    struct error *err);

/* Counts a request as timed out, and records how long it waited. The caller counts it as failed. */
MUST_CHECK enum status tally_timeout(struct tally *tally, struct request_wait wait,
                                     struct error *err);

/* Counts a request that was still waiting for a connection when sending ended, and adds its wait to
 * the latencies. */
void tally_unsent(struct tally *tally, double waited_ms);

/* Call once, when the run is over. sending_ms is how long requests were being sent.
 *
 * A flat-out run has no schedule: a connection sends when its last reply has come. So a daemon that
 * freezes delays only one request on each connection, among thousands of quick ones. For each such
 * stall, this adds the requests that the connection would have sent meanwhile, one for each median
 * latency, each waiting until the stall ended. HdrHistogram and wrk make the same correction. */
void tally_finish(struct tally *tally, double sending_ms);

/* The latency in ms that so many percent of all requests met. It is infinite if more than the rest
 * were refused or failed outright, and NaN if no request was due. */
double tally_percentile(const struct tally *tally, unsigned percent);

/* The same, of the answered requests alone. */
double tally_answered_percentile(const struct tally *tally, unsigned percent);

/* Whether moed-load gave up on some request, so that the true percentiles may be higher. */
static inline bool tally_is_lower_bound(const struct tally *tally)
{
    return tally->timed_out || tally->unsent;
}

/* Whether 99% of all requests were answered within --p99-ms. */
bool tally_meets_target(const struct tally *tally);

/* Fails, saying why, if a request failed or every request was refused. */
MUST_CHECK enum status tally_judge(const struct tally *tally, struct error *err);

/* The answered requests, for each second of the run. */
static inline double tally_requests_per_second(const struct tally *tally)
{
    return (double)tally->answered / tally->seconds;
}

/* The tokens of the answered requests, for each second of the run. */
static inline double tally_tokens_per_second(const struct tally *tally)
{
    return tally_requests_per_second(tally) * tally->target->options->tokens;
}

/* How evenly one layer's tokens fell on its experts. An assignment is one token sent to one expert.
 * If the layer had no assignments, the ratios are NaN. */
struct balance {
    uint64_t assignments;
    unsigned hottest; /* the expert with the most tokens */
    unsigned idle;    /* how many experts had none */
    double imbalance; /* the hottest expert's tokens over the mean */
    double entropy_bits;
    double skew; /* the exponent of the Zipf law that fits best */

    /* For each capacity factor, the share of the assignments that would be dropped. */
    double dropped_in_run[CAPACITY_FACTORS];      /* if the whole run were one batch */
    double dropped_in_requests[CAPACITY_FACTORS]; /* if each request were one batch */
};

/* Works out the balance of target->layers[layer] from its experts' counts. */
struct balance tally_balance(const struct tally *tally, size_t layer);
