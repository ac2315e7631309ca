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
    const double *bounds; /* rising; a bucket includes its bound */
    size_t bound_count;
    _Atomic uint64_t counts[MAX_BOUNDS + 1]; /* the last in use has no bound */
    _Atomic double sum;
};

/* A copy whose count agrees with its buckets, whatever was being counted meanwhile. */
struct histogram_reading {
    uint64_t counts[MAX_BOUNDS + 1], count;
    double sum;
};

struct histogram_reading histogram_read(const struct histogram *histogram);

enum call_kind { CALL_FORWARD, CALL_ROUTE, CALL_OTHER, CALL_KINDS };

/* Of answered forward requests. */
struct layer_stats {
    _Atomic uint64_t tokens;
    _Atomic uint64_t *expert_tokens; /* [rule.experts] */
};

struct stats {
    const struct moed_model_info *model;
    double started; /* by clock_now */

    _Atomic uint64_t responses[CALL_KINDS][STATUS_CODES];
    struct histogram latency_seconds, queue_seconds; /* of answered forward requests */
    struct histogram batch_tokens, batch_seconds;
    struct layer_stats layers[]; /* one for each of the model's */
};

struct stats *stats_create(const struct moed_model_info *model); /* NULL on failure */
void stats_destroy(struct stats *stats);

/* For a forward request that is answered with 200. */
void stats_count_forward(struct stats *stats, const struct moed_layer_info *layer,
                         const struct moed_span *span, double seconds, double queue_seconds);

void stats_count_batch(struct stats *stats, const struct moed_span *spans, size_t span_count,
                       double seconds);
