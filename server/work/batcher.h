/* batcher.h - merges concurrent requests into one pass over a layer's weights.
 *
 * Any thread may submit. One compute thread runs the batches. There are two queues:
 *
 *   short jobs   Up to MOED_INTERLUDE_TOKENS, as in decoding. A batch holds the oldest job that the
 *                elevator does not hold back, and the other short jobs for its layer.
 *   long jobs    As in prefill. A batch holds the oldest job, and the other long jobs for its
 *                layer. A job that does not fit runs in slices, and goes to the back after each.
 *
 * While both have work, each gets half of the time. Short batches take theirs as interludes in the
 * middle of a long batch, so they need not wait for its end.
 */
#pragma once

#include "base/error.h"
#include "server/work/elevator.h"

struct job {
    const struct moed_layer_info *layer;
    struct moed_span span; /* at least one token; comes back with overflow set */

    /* Whether the job's client has left. The compute thread calls this before each slice of a job
     * that has waited long, and drops the job if so. */
    bool (*abandoned)(struct job *job);
    /* Called when the job ends: with OK, with ERR_OVERFLOW, with ERR_CANCELLED if it was abandoned,
     * or with ERR_BUSY if the batcher closed. */
    void (*done)(struct job *job, enum status status);

    double queue_seconds, compute_seconds; /* set before done is called */

    /* Private to the batcher. */
    struct job *next;
    size_t finished; /* the tokens that batches have taken so far */
    double submitted;
    struct ticket ticket; /* all zero, unless the elevator knows of the job */
};

/* The work in that many of a span's tokens. Its unit is a token that goes to the layer's usual
 * number of experts, so a token sent to twice as many counts twice. A token sent to fewer still
 * counts once, except in a projection, whose down matrix gets a row for each expert of a token. */
static inline size_t work_of(const struct moed_layer_info *layer, const struct moed_span *span,
                             size_t tokens)
{
    size_t work = divide_up(tokens * span->top_k, layer->top_k);

    return span->operation == MOED_PROJECT ? work : max_size(tokens, work);
}

struct batcher;

/* Returns NULL if memory runs out. A job counts as at most 3/4 of max_queue_tokens, so the longest
 * job leaves room for short ones, and can get in while a few short ones wait. clock is
 * clock_now, except in a simulation. */
struct batcher *batcher_create(const struct moed_model_info *model, size_t max_queue_tokens,
                               size_t max_batch_tokens, double (*clock)(void));
void batcher_destroy(struct batcher *batcher);

/* OK:       job->done runs exactly once. The job and its arrays must live until then.
 * ERR_BUSY: the queue is full or closed. Nothing was kept, and job->done never runs. */
MUST_CHECK enum status batcher_submit(struct batcher *batcher, struct job *job, struct error *err);

/* Fails with ERR_BUSY if the queue has no room now for a job of this much work. */
MUST_CHECK enum status batcher_check_room(struct batcher *batcher, size_t work, struct error *err);

/* The work that is waiting, as counted against max_queue_tokens. */
size_t batcher_queued(struct batcher *batcher);

struct layer_batch {
    const struct moed_layer_info *layer;
    struct moed_span *spans; /* one for each job */
    size_t count;
    bool is_long;
    const struct moed_layer_info *next_layer; /* as elevator_next_layer gives it */
    double seconds; /* set once it has run; without the time of its interludes */
};

/* What runs the batches. */
struct batch_runner {
    /* Runs the spans as moed_run does, and sets their overflow. During a long batch, it should
     * call batcher_run often. */
    void (*run)(void *context, const struct layer_batch *batch);
    /* Called after run, and before any of the batch's jobs is done. */
    void (*count)(void *context, const struct layer_batch *batch);
    void *context;
};

/* Runs one batch, if any job may run now, and returns whether it took a job from the queue. It
 * cancels the jobs whose clients have left, ends those that the batch finished, and requeues those
 * that have tokens left. Only the compute thread calls this.
 *
 * Called from within a long batch, it runs an interlude: a short batch of at most
 * MOED_INTERLUDE_TOKENS, unless the short jobs have had their share of the time. Called from within
 * a short batch, it does nothing. */
bool batcher_run(struct batcher *batcher, const struct batch_runner *runner);

/* Whether a job has come, or the batcher has closed, since batcher_run last looked. It is cheap,
 * and any thread may call it. */
bool batcher_has_news(struct batcher *batcher);

/* After batcher_run has returned false: the time at which it must be called again even without
 * news, because the elevator holds jobs until then; or INFINITY. */
double batcher_deadline(struct batcher *batcher);

/* Sleeps until there is news, or until the deadline. Only the compute thread calls this. */
void batcher_await(struct batcher *batcher);

/* Sets a callback that batcher_submit calls when its job wakes the compute thread. It is left out
 * if other jobs are waiting, since the elevator is then likely to hold the new job with them. Only
 * the compute thread calls this, before its first batcher_await. */
void batcher_on_wake(struct batcher *batcher, moed_callback *callback, void *context);

bool batcher_closed(struct batcher *batcher);

/* Refuses further jobs and fails those that wait. A batch that is running goes on to its end. */
void batcher_close(struct batcher *batcher);
