/* batcher.h - merges concurrent requests into one pass over a layer's weights.
 *
 * Any thread may submit. One compute thread runs the batches. A batch holds the oldest job and
 * whatever else is queued for its layer, and never waits for more. A job that is too long runs in
 * slices, and goes to the back of the queue after each.
 */
#pragma once

#include "base/error.h"
#include "experts/moed.h"

struct job {
    const struct moed_layer_info *layer;
    struct moed_span span; /* at least one token; comes back with overflow set */

    /* Asked on the compute thread before a slice, if the job has had to wait. */
    bool (*abandoned)(struct job *job);
    /* OK, ERR_OVERFLOW, ERR_CANCELLED if abandoned, or ERR_BUSY if the batcher closed. */
    void (*done)(struct job *job, enum status status);

    double queue_seconds, compute_seconds; /* out */

    /* The batcher's own. */
    struct job *next;
    size_t finished; /* tokens */
    double submitted;
};

/* The work in that many of a span's tokens. Its unit is a token that goes to the layer's usual
 * number of experts, so a token sent to twice as many counts twice. A token sent to fewer still
 * counts once, except in a projection: there, the down matrix gets a row for each expert of a
 * token.
 */
static inline size_t work_of(const struct moed_layer_info *layer, const struct moed_span *span,
                             size_t tokens)
{
    size_t work = divide_up(tokens * span->top_k, layer->top_k);

    return span->operation == MOED_PROJECT ? work : max_size(tokens, work);
}

struct batcher;

/* NULL on failure. A job counts as at most three quarters of max_queue_tokens, so that the longest
 * neither shuts out short ones nor is shut out by them. */
struct batcher *batcher_create(size_t max_queue_tokens, size_t max_batch_tokens);
void batcher_destroy(struct batcher *batcher);

/* OK:       job->done runs exactly once. The job and its arrays must live until then.
 * ERR_BUSY: the queue is full or closed. Nothing was kept, and job->done never runs. */
MUST_CHECK enum status batcher_submit(struct batcher *batcher, struct job *job, struct error *err);

/* What batcher_submit would say now to this much work. */
MUST_CHECK enum status batcher_check_room(struct batcher *batcher, size_t work, struct error *err);

/* The work that is waiting, as counted against max_queue_tokens. */
size_t batcher_queued(struct batcher *batcher);

/* Runs spans as moed_run does, and sets their overflow. */
typedef void batch_runner(void *context, const struct moed_layer_info *layer,
                          struct moed_span *spans, size_t span_count);

/* Runs one batch, if any job waits. Only the compute thread calls these two, and in turn. */
void batcher_run(struct batcher *batcher, batch_runner *run, void *context);

/* Ends that batch's jobs, and puts back those that have tokens left. Others may await meanwhile. */
void batcher_settle(struct batcher *batcher);

/* Returns once a job waits or the batcher has closed. Many threads may wait at once. They stay
 * awake for that long, giving way to any other thread that wants their CPU, and then sleep. */
void batcher_await(struct batcher *batcher, double awake_seconds);

bool batcher_closed(struct batcher *batcher);

/* Refuses further jobs and fails those that wait. A batch that is running goes on to its end. */
void batcher_close(struct batcher *batcher);
