#include "server/work/batcher.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

/* Checking whether a client has left costs a system call, so the check is made only for a job that
 * has waited this many seconds. */
static const double long_wait = 0.005;

enum state { EMPTY, EMPTY_WITH_SLEEPERS, READY };

struct batcher {
    size_t max_queued, max_batch_tokens;

    pthread_mutex_t lock;
    struct job *head, **tail;
    atomic_size_t queued; /* the work that is waiting; written under the lock */
    atomic_bool closed;   /* also written under the lock */
    /* An enum state, used as a futex. With a condition variable, the woken threads would queue for
     * its mutex. READY means that a job waits or that the batcher has closed. */
    atomic_int state;

    /* The compute thread's batch, with room for max_batch_tokens of each. */
    size_t count;
    struct job **jobs;
    struct moed_span *spans;
};

struct batcher *batcher_create(size_t max_queue_tokens, size_t max_batch_tokens)
{
    struct batcher *b = malloc(sizeof *b);

    if (!b)
        return NULL;
    *b = (struct batcher){
        .max_queued = max_queue_tokens,
        .max_batch_tokens = max_batch_tokens,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .tail = &b->head,
        .jobs = calloc(max_batch_tokens, sizeof *b->jobs),
        .spans = calloc(max_batch_tokens, sizeof *b->spans),
    };
    if (b->jobs && b->spans)
        return b;
    batcher_destroy(b);
    return NULL;
}

void batcher_destroy(struct batcher *b)
{
    if (!b)
        return;
    free(b->jobs);
    free(b->spans);
    free(b);
}

/* The work in a job's tokens that no batch has taken yet. */
static size_t work_left(const struct job *job)
{
    return work_of(job->layer, &job->span, job->span.tokens - job->finished);
}

/* What a job with this much work counts as in the queue: at most 3/4 of the queue's limit. */
static size_t charge(const struct batcher *b, size_t work)
{
    return min_size(work, b->max_queued - b->max_queued / 4);
}

size_t batcher_queued(struct batcher *b)
{
    return b->queued;
}

enum status batcher_check_room(struct batcher *b, size_t work, struct error *err)
{
    size_t queued = b->queued;

    if (queued + charge(b, work) > b->max_queued)
        return fail(err, ERR_BUSY, "the queue is full: %zu of %zu tokens are waiting; try again",
                    queued, b->max_queued);
    return OK;
}

/* Puts a job at the back of the queue's list, without counting its work. The caller holds the
 * lock. */
static void append(struct batcher *b, struct job *job)
{
    job->next = NULL;
    *b->tail = job;
    b->tail = &job->next;
}

/* Makes every thread in batcher_await return. */
static void wake_waiters(struct batcher *b)
{
    if (atomic_exchange(&b->state, READY) == EMPTY_WITH_SLEEPERS)
        syscall(SYS_futex, &b->state, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void batcher_await(struct batcher *b, double awake_seconds)
{
    for (double end = clock_now() + awake_seconds; b->state != READY && clock_now() < end;)
        sched_yield();
    for (int state; (state = b->state) != READY;)
        if (atomic_compare_exchange_weak(&b->state, &state, EMPTY_WITH_SLEEPERS))
            syscall(SYS_futex, &b->state, FUTEX_WAIT_PRIVATE, EMPTY_WITH_SLEEPERS, NULL);
}

bool batcher_closed(struct batcher *b)
{
    return b->closed;
}

enum status batcher_submit(struct batcher *b, struct job *job, struct error *err)
{
    job->finished = 0;
    job->compute_seconds = 0;
    job->span.overflow = job->span.tokens;
    job->submitted = clock_now();

    pthread_mutex_lock(&b->lock);
    enum status status = b->closed ? fail(err, ERR_BUSY, "the server is shutting down")
                                   : batcher_check_room(b, work_left(job), err);
    if (status == OK) {
        b->queued += charge(b, work_left(job));
        append(b, job);
    }
    pthread_mutex_unlock(&b->lock);
    if (status == OK)
        wake_waiters(b);
    return status;
}

/* Records how long a job waited, and hands it back to its owner, who may free it. */
static void finish(struct job *job, enum status status)
{
    job->queue_seconds = clock_now() - job->submitted - job->compute_seconds;
    job->done(job, status);
}

void batcher_close(struct batcher *b)
{
    pthread_mutex_lock(&b->lock);
    struct job *job = b->head;
    b->head = NULL;
    b->closed = true;
    pthread_mutex_unlock(&b->lock);
    wake_waiters(b);

    for (struct job *next; job; job = next) {
        next = job->next;
        finish(job, ERR_BUSY);
    }
}

/* The most tokens of a job that come to no more than this much work: the inverse of work_of. */
static size_t tokens_within(const struct job *job, size_t work)
{
    size_t tokens = work * job->layer->top_k / job->span.top_k;

    return job->span.operation == MOED_PROJECT ? tokens : min_size(tokens, work);
}

/* Moves the oldest job, and later jobs for the same layer, out of the queue into b->jobs and
 * b->spans. Returns how many it moved. The caller holds the lock.
 *
 * A job that does not fit is cut, but its slice may only start a batch or top up one that is at
 * least half full. So a short job is never held up by a long slice that joined its batch. */
static size_t gather(struct batcher *b)
{
    const struct moed_layer_info *layer = b->head->layer;
    size_t room = b->max_batch_tokens; /* in work, as work_of counts it */
    size_t count = 0;

    for (struct job **link = &b->head, *job; room && (job = *link);) {
        size_t left = job->span.tokens - job->finished;
        size_t fit = tokens_within(job, room);
        size_t tokens = min_size(left, count == 0 ? max_size(fit, 1) : fit);
        bool takes_slices = count == 0 || room <= b->max_batch_tokens / 2;
        if (job->layer != layer || tokens == 0 || (tokens < job->span.tokens && !takes_slices)) {
            link = &job->next;
            continue;
        }

        *link = job->next;
        if (!*link)
            b->tail = link;
        b->jobs[count] = job;
        b->spans[count++] = moed_slice(layer, &job->span, job->finished, tokens);
        room -= min_size(room, work_of(layer, &job->span, tokens));

        b->queued -= charge(b, work_left(job));
        job->finished += tokens;
        b->queued += charge(b, work_left(job)); /* the job's remaining tokens still count */
    }
    return count;
}

/* Gathers a batch, if any job waits, and returns the number of jobs in it. If no work is left after
 * that, batcher_await will block again. */
static size_t next_batch(struct batcher *b)
{
    pthread_mutex_lock(&b->lock);
    size_t count = b->head ? gather(b) : 0;
    if (b->queued == 0 && !b->closed)
        b->state = EMPTY;
    pthread_mutex_unlock(&b->lock);
    return count;
}

/* Ends a job early, and takes its remaining tokens off the count of queued work. */
static void drop(struct batcher *b, struct job *job, enum status status)
{
    pthread_mutex_lock(&b->lock);
    b->queued -= charge(b, work_left(job));
    pthread_mutex_unlock(&b->lock);
    finish(job, status);
}

/* Drops each of the batch's count jobs whose client has left. Returns how many jobs remain. */
static size_t drop_abandoned(struct batcher *b, size_t count)
{
    double now = clock_now();
    size_t kept = 0;

    for (size_t i = 0; i < count; i++) {
        struct job *job = b->jobs[i];
        if (now - job->submitted > long_wait && job->abandoned(job)) {
            drop(b, job, ERR_CANCELLED);
        } else {
            b->jobs[kept] = job;
            b->spans[kept++] = b->spans[i];
        }
    }
    return kept;
}

/* Puts a job that has tokens left at the back of the queue, or fails it if the batcher closed. */
static void requeue(struct batcher *b, struct job *job)
{
    pthread_mutex_lock(&b->lock);
    bool closed = b->closed;
    if (!closed)
        append(b, job);
    pthread_mutex_unlock(&b->lock);
    if (closed)
        finish(job, ERR_BUSY);
}

/* After a slice of a job has run, fails the job if the slice overflowed, requeues it if it has
 * tokens left, and otherwise ends it with OK. */
static void settle(struct batcher *b, struct job *job, const struct moed_span *slice)
{
    if (slice->overflow < slice->tokens) {
        job->span.overflow = job->finished - slice->tokens + slice->overflow;
        drop(b, job, ERR_OVERFLOW);
    } else if (job->finished < job->span.tokens) {
        requeue(b, job);
    } else {
        finish(job, OK);
    }
}

void batcher_run(struct batcher *b, batch_runner *run, void *context)
{
    b->count = drop_abandoned(b, next_batch(b));
    if (b->count == 0)
        return;

    double start = clock_now();
    run(context, b->jobs[0]->layer, b->spans, b->count);
    double seconds = clock_now() - start;
    for (size_t i = 0; i < b->count; i++)
        b->jobs[i]->compute_seconds += seconds;
}

void batcher_settle(struct batcher *b)
{
    for (size_t i = 0; i < b->count; i++)
        settle(b, b->jobs[i], &b->spans[i]);
}
