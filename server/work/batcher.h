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

    /* Whether the job's client has left. The compute thread calls this before each slice of a job
     * that has had to wait, and drops the job if so. */
    bool (*abandoned)(struct job *job);
    /* Called when the job ends: with OK, with ERR_OVERFLOW, with ERR_CANCELLED if it was abandoned,
     * or with ERR_BUSY if the batcher closed. */
    void (*done)(struct job *job, enum status status);

    double queue_seconds, compute_seconds; /* set before done is called */

    /* Private to the batcher. */
    struct job *next;
    size_t finished; /* the tokens that batches have taken so far */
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

/* Returns NULL if memory runs out. A job counts as at most 3/4 of max_queue_tokens, so the longest
 * job leaves room for short ones, and can get in while a few short ones wait. */
struct batcher *batcher_create(size_t max_queue_tokens, size_t max_batch_tokens);
void batcher_destroy(struct batcher *batcher);

/* OK:       job->done runs exactly once. The job and its arrays must live until then.
 * ERR_BUSY: the queue is full or closed. Nothing was kept, and job->done never runs. */
MUST_CHECK enum status batcher_submit(struct batcher *batcher, struct job *job, struct error *err);

/* Fails with ERR_BUSY if the queue has no room now for a job of this much work. */
MUST_CHECK enum status batcher_check_room(struct batcher *batcher, size_t work, struct error *err);

/* The work that is waiting, as counted against max_queue_tokens. */
size_t batcher_queued(struct batcher *batcher);

/* Runs spans as moed_run does, and sets their overflow. */
typedef void batch_runner(void *context, const struct moed_layer_info *layer,
                          struct moed_span *spans, size_t span_count);

/* Takes one batch from the queue, if any job waits. It cancels the jobs whose clients have left,
 * and runs the rest, which batcher_settle then ends. Only the compute thread calls these two, and
 * it alternates between them. */
void batcher_run(struct batcher *batcher, batch_runner *run, void *context);

/* Ends the jobs that the last batch finished, and requeues the jobs that have tokens left. Other
 * threads may be in batcher_await meanwhile. */
void batcher_settle(struct batcher *batcher);

/* Returns once a job waits or the batcher has closed. Many threads may wait at once. Each polls for
 * awake_seconds, yielding to any other thread that wants its CPU, and then sleeps. */
void batcher_await(struct batcher *batcher, double awake_seconds);

bool batcher_closed(struct batcher *batcher);

/* Refuses further jobs and fails those that wait. A batch that is running goes on to its end. */
void batcher_close(struct batcher *batcher);
