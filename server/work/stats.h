/* stats.h - running counts of what the daemon has done. /v1/stats and /metrics both read them.
 *
 * Any thread may count or read, and none takes a lock. A request is counted before its reply
 * leaves, so a client that has its replies finds them all here.
 */
#pragma once

#include <stdatomic.h>

#include "experts/moed.h"

enum { MAX_BOUNDS = 48, STATUS_CODES = 600 };

struct histogram {
    const double *bounds; /* each bucket's upper bound, inclusive, in rising order */
    size_t bound_count;
    /* Counts[bound_count] is for values above every bound. */
    _Atomic uint64_t counts[MAX_BOUNDS + 1];
    _Atomic double sum;
};

/* A copy whose count agrees with its buckets, whatever was being counted meanwhile. */
struct histogram_reading {
    uint64_t counts[MAX_BOUNDS + 1], count;
    double sum;
};

struct histogram_reading histogram_read(const struct histogram *histogram);

enum call_kind { CALL_FORWARD, CALL_ROUTE, CALL_OTHER, CALL_KINDS };

/* One layer's counts, over the /forward and /experts requests that were answered with 200. */
struct layer_stats {
    _Atomic uint64_t tokens;
    _Atomic uint64_t *expert_tokens; /* [the layer's experts] */
};

struct look_ahead_stats {
    _Atomic uint64_t guesses; /* experts guessed for a batch that then came */
    _Atomic uint64_t hits;    /* the guesses that it used; counted after them */
    _Atomic uint64_t warmed_layers;
};

struct stats {
    const struct moed_model_info *model;
    double started; /* by clock_now */

    _Atomic uint64_t responses[CALL_KINDS][STATUS_CODES];
    struct histogram latency_seconds, queue_seconds; /* of the requests that layer_stats counts */
    struct histogram batch_tokens, batch_requests, batch_seconds;
    struct look_ahead_stats look_ahead;
    struct layer_stats layers[]; /* one for each of the model's */
};

struct stats *stats_create(const struct moed_model_info *model); /* NULL on failure */
void stats_destroy(struct stats *stats);

/* Counts the tokens, chosen experts and times of a /forward or /experts request that was answered
 * with 200. */
void stats_count_forward(struct stats *stats, const struct moed_layer_info *layer,
                         const struct moed_span *span, double seconds, double queue_seconds);

/* Counts one batch's tokens, its duration, and its requests, of which each has one span. */
void stats_count_batch(struct stats *stats, const struct moed_span *spans, size_t span_count,
                       double seconds);
