#include "server/work/batcher.h"

#include <linux/futex.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Checking whether a client has left costs a system call, so the check is made only for a job that
 * has waited this many seconds. A short job gets far longer: a batch may have hundreds of them,
 * each is little work, and the elevator makes them wait on purpose. */
static const double long_job_check_wait = 0.005, short_job_check_wait = 2 * ELEVATOR_MAX_HOLD;

/* The most seconds of their share that short jobs can save up while a long batch runs. */
static const double max_credit = 0.004;

/* A short job with more tokens than this would read most of a layer's weights by itself. So if a
 * long job waits for the same layer, it joins that one's queue, and shares its pass. So does any
 * short job while only one layer is in use, since no stream can then be waiting for it. */
enum { FEW_TOKENS = 8 };

enum state { NO_NEWS, NO_NEWS_AND_ASLEEP, NEWS };

struct queue {
    struct job *head, **tail;
};

/* A batch, with the job of each span. */
struct job_batch {
    struct layer_batch batch;
    struct job **jobs;
    bool running;
};

struct batcher {
    size_t max_queued, max_batch_tokens;
    double (*clock)(void);
    moed_callback *on_wake; /* may be NULL */
    void *on_wake_context;

    pthread_mutex_t lock;
    struct queue short_jobs, long_jobs;
    struct elevator *elevator;
    atomic_size_t queued; /* the work that is waiting; written under the lock */
    atomic_bool closed;   /* also written under the lock */
    atomic_int state;     /* an enum state, used as a futex */

    /* The rest is the compute thread's. */
    struct job_batch short_batch, long_batch;
    double deadline;          /* when a waiting job may become ready without news */
    double credit;            /* the seconds by which long jobs have had more than short ones */
    double long_resumed;      /* when the long batch began, or its last interlude ended */
    double interlude_seconds; /* of the long batch so far */
};

static bool allocate_batch(struct job_batch *batch, size_t tokens, bool is_long)
{
    batch->batch.is_long = is_long;
    batch->batch.spans = calloc(tokens, sizeof *batch->batch.spans);
    batch->jobs = calloc(tokens, sizeof *batch->jobs);
    return batch->batch.spans && batch->jobs;
}

struct batcher *batcher_create(const struct moed_model_info *model, size_t max_queue_tokens,
                               size_t max_batch_tokens, double (*clock)(void))
{
    struct batcher *b = malloc(sizeof *b);

    if (!b)
        return NULL;
    *b = (struct batcher){
        .max_queued = max_queue_tokens,
        .max_batch_tokens = max_batch_tokens,
        .clock = clock,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .short_jobs.tail = &b->short_jobs.head,
        .long_jobs.tail = &b->long_jobs.head,
        .elevator = elevator_create(model),
        .deadline = INFINITY,
    };
    if (b->elevator && allocate_batch(&b->short_batch, max_batch_tokens, false) &&
        allocate_batch(&b->long_batch, max_batch_tokens, true))
        return b;
    batcher_destroy(b);
    return NULL;
}

void batcher_destroy(struct batcher *b)
{
    if (!b)
        return;
    free(b->short_batch.jobs);
    free(b->short_batch.batch.spans);
    free(b->long_batch.jobs);
    free(b->long_batch.batch.spans);
    elevator_destroy(b->elevator);
    free(b);
}

/* Submitting ----------------------------------------------------------------------------------- */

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

/* Puts a job at the back of a queue, without counting its work. The caller holds the lock. */
static void append(struct queue *queue, struct job *job)
{
    job->next = NULL;
    *queue->tail = job;
    queue->tail = &job->next;
}

/* Whether a new job belongs in the queue of short jobs. The caller holds the lock. */
static bool is_short(const struct batcher *b, const struct job *job)
{
    size_t work = work_left(job);

    if (work > min_size(MOED_INTERLUDE_TOKENS, b->max_batch_tokens))
        return false;
    if (work <= FEW_TOKENS && elevator_next_layer(b->elevator, job->layer))
        return true;
    for (const struct job *other = b->long_jobs.head; other; other = other->next)
        if (other->layer == job->layer)
            return false;
    return true;
}

/* Queues a new job. The elevator hears only of short jobs that run whole experts: a stream sends
 * one of those to each layer, perhaps beside a call for the routing. The caller holds the lock. */
static void enqueue(struct batcher *b, struct job *job)
{
    struct queue *queue = is_short(b, job) ? &b->short_jobs : &b->long_jobs;
    enum moed_operation operation = job->span.operation;

    job->submitted = b->clock();
    job->ticket = (struct ticket){0};
    if (queue == &b->short_jobs && (operation == MOED_FORWARD || operation == MOED_EXPERTS))
        job->ticket = elevator_arrive(b->elevator, job->layer, work_left(job), job->submitted);
    b->queued += charge(b, work_left(job));
    append(queue, job);
}

/* Tells the compute thread that there is news, and returns whether it had to be woken. */
static bool announce(struct batcher *b)
{
    bool was_asleep = atomic_exchange(&b->state, NEWS) == NO_NEWS_AND_ASLEEP;

    if (was_asleep)
        syscall(SYS_futex, &b->state, FUTEX_WAKE_PRIVATE, 1);
    return was_asleep;
}

enum status batcher_submit(struct batcher *b, struct job *job, struct error *err)
{
    job->finished = 0;
    job->compute_seconds = 0;
    job->span.overflow = job->span.tokens;

    pthread_mutex_lock(&b->lock);
    bool was_empty = b->queued == 0;
    enum status status = b->closed ? fail(err, ERR_BUSY, "the server is shutting down")
                                   : batcher_check_room(b, work_left(job), err);
    if (status == OK)
        enqueue(b, job);
    pthread_mutex_unlock(&b->lock);
    if (status == OK && announce(b) && was_empty && b->on_wake)
        b->on_wake(b->on_wake_context);
    return status;
}

/* Waiting and closing -------------------------------------------------------------------------- */

bool batcher_has_news(struct batcher *b)
{
    return b->state == NEWS;
}

double batcher_deadline(struct batcher *b)
{
    return b->deadline;
}

void batcher_await(struct batcher *b)
{
    double seconds = fmin(b->deadline - b->clock(), 3600);
    int state = NO_NEWS;

    if (seconds > 0 && atomic_compare_exchange_strong(&b->state, &state, NO_NEWS_AND_ASLEEP)) {
        struct timespec timeout = {(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)};
        syscall(SYS_futex, &b->state, FUTEX_WAIT_PRIVATE, NO_NEWS_AND_ASLEEP, &timeout);
    }
}

void batcher_on_wake(struct batcher *b, moed_callback *callback, void *context)
{
    b->on_wake = callback;
    b->on_wake_context = context;
}

bool batcher_closed(struct batcher *b)
{
    return b->closed;
}

/* Records how long a job waited, and hands it back to its owner, who may free it. */
static void finish(struct batcher *b, struct job *job, enum status status)
{
    job->queue_seconds = b->clock() - job->submitted - job->compute_seconds;
    job->done(job, status);
}

void batcher_close(struct batcher *b)
{
    pthread_mutex_lock(&b->lock);
    *b->short_jobs.tail = b->long_jobs.head;
    struct job *job = b->short_jobs.head;
    b->short_jobs = (struct queue){.tail = &b->short_jobs.head};
    b->long_jobs = (struct queue){.tail = &b->long_jobs.head};
    b->closed = true;
    pthread_mutex_unlock(&b->lock);
    announce(b);

    for (struct job *next; job; job = next) {
        next = job->next;
        finish(b, job, ERR_BUSY);
    }
}

/* Choosing a batch ----------------------------------------------------------------------------- */

/* The most tokens of a job that come to no more than this much work: the inverse of work_of. */
static size_t tokens_within(const struct job *job, size_t work)
{
    size_t tokens = work * job->layer->top_k / job->span.top_k;

    return job->span.operation == MOED_PROJECT ? tokens : min_size(tokens, work);
}

/* Moves a job out of its queue into a batch, with so many of its tokens. link points to the job.
 * The caller holds the lock. */
static void take(struct batcher *b, struct queue *queue, struct job **link, size_t tokens,
                 struct job_batch *into)
{
    struct job *job = *link;
    struct layer_batch *batch = &into->batch;

    *link = job->next;
    if (!*link)
        queue->tail = link;
    if (job->ticket.layer)
        elevator_board(b->elevator, &job->ticket);
    into->jobs[batch->count] = job;
    batch->spans[batch->count++] = moed_slice(job->layer, &job->span, job->finished, tokens);

    b->queued -= charge(b, work_left(job));
    job->finished += tokens;
    b->queued += charge(b, work_left(job)); /* the job's remaining tokens still count */
}

/* Fills the long batch from the jobs for the oldest long job's layer. The caller holds the lock.
 *
 * A job that does not fit is cut, but its slice may only start a batch or top up one that is at
 * least half full. So a small job is never held up by a large slice that joined its batch. */
static void gather_long(struct batcher *b)
{
    struct layer_batch *batch = &b->long_batch.batch;
    size_t room = b->max_batch_tokens; /* in work, as work_of counts it */

    batch->layer = b->long_jobs.head->layer;
    batch->count = 0;
    for (struct job **link = &b->long_jobs.head, *job; room && (job = *link);) {
        size_t left = job->span.tokens - job->finished;
        size_t fit = tokens_within(job, room);
        size_t tokens = min_size(left, batch->count == 0 ? max_size(fit, 1) : fit);
        bool takes_slices = batch->count == 0 || room <= b->max_batch_tokens / 2;
        if (job->layer != batch->layer || tokens == 0 ||
            (tokens < job->span.tokens && !takes_slices)) {
            link = &job->next;
            continue;
        }
        room -= min_size(room, work_of(job->layer, &job->span, tokens));
        take(b, &b->long_jobs, link, tokens, &b->long_batch);
    }
}

/* Fills the short batch with whole jobs that are like the leader, the oldest first: they have its
 * layer, and the elevator knows of them if it knows of the leader. So a call for the routing does
 * not carry off streams that are waiting for others. The caller holds the lock. */
static void gather_short(struct batcher *b, const struct job *leader)
{
    struct layer_batch *batch = &b->short_batch.batch;
    size_t room = b->max_batch_tokens;

    if (b->long_batch.running)
        room = min_size(room, MOED_INTERLUDE_TOKENS);
    batch->layer = leader->layer;
    batch->next_layer = elevator_next_layer(b->elevator, leader->layer);
    batch->count = 0;
    for (struct job **link = &b->short_jobs.head, *job; room && (job = *link);) {
        if (job->layer != leader->layer || job->ticket.layer != leader->ticket.layer ||
            work_left(job) > room) {
            link = &job->next;
            continue;
        }
        room -= work_left(job);
        take(b, &b->short_jobs, link, job->span.tokens, &b->short_batch);
    }
}

/* The oldest short job that the elevator does not hold. If it holds them all, this returns NULL,
 * and sets the deadline to when that may change. The caller holds the lock. */
static const struct job *find_leader(struct batcher *b, double now)
{
    const struct job *job = b->short_jobs.head;

    if (!job)
        return NULL;
    struct elevator_plan plan = elevator_plan(b->elevator, now);
    while (job && elevator_holds(b->elevator, &plan, &job->ticket, now))
        job = job->next;
    if (!job)
        b->deadline = fmin(plan.until, b->short_jobs.head->submitted + ELEVATOR_MAX_HOLD);
    return job;
}

/* Gathers the batch whose turn it is, or returns NULL if no job may run now. */
static struct job_batch *next_batch(struct batcher *b, double now)
{
    struct job_batch *batch = NULL;

    pthread_mutex_lock(&b->lock);
    if (!b->closed)
        b->state = NO_NEWS;
    if (!b->long_jobs.head && !b->long_batch.running)
        b->credit = max_credit;
    b->deadline = b->credit > 0 ? INFINITY : now - b->credit;

    const struct job *leader = b->credit > 0 ? find_leader(b, now) : NULL;
    if (leader) {
        gather_short(b, leader);
        batch = &b->short_batch;
        b->deadline = now; /* more may be ready */
    } else if (b->long_jobs.head && !b->long_batch.running) {
        gather_long(b);
        batch = &b->long_batch;
    }
    pthread_mutex_unlock(&b->lock);
    return batch;
}

/* Running a batch ------------------------------------------------------------------------------ */

/* Ends a job early, and takes its remaining tokens off the count of queued work. */
static void drop(struct batcher *b, struct job *job, enum status status)
{
    pthread_mutex_lock(&b->lock);
    b->queued -= charge(b, work_left(job));
    pthread_mutex_unlock(&b->lock);
    finish(b, job, status);
}

/* Drops each of a batch's jobs whose client has left. */
static void drop_abandoned(struct batcher *b, struct job_batch *taken, double now)
{
    struct layer_batch *batch = &taken->batch;
    double check_wait = batch->is_long ? long_job_check_wait : short_job_check_wait;
    size_t kept = 0;

    for (size_t i = 0; i < batch->count; i++) {
        struct job *job = taken->jobs[i];
        if (now - job->submitted > check_wait && job->abandoned(job)) {
            drop(b, job, ERR_CANCELLED);
        } else {
            taken->jobs[kept] = job;
            batch->spans[kept++] = batch->spans[i];
        }
    }
    batch->count = kept;
}

/* Puts a job that has tokens left at the back of its queue, or fails it if the batcher closed. */
static void requeue(struct batcher *b, struct job *job)
{
    pthread_mutex_lock(&b->lock);
    bool closed = b->closed;
    if (!closed)
        append(&b->long_jobs, job);
    pthread_mutex_unlock(&b->lock);
    if (closed)
        finish(b, job, ERR_BUSY);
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
        finish(b, job, OK);
    }
}

/* Tells the elevator that a batch of the jobs that it knows has run. */
static void depart(struct batcher *b, const struct layer_batch *batch)
{
    size_t work = 0;

    for (size_t i = 0; i < batch->count; i++)
        work += work_of(batch->layer, &batch->spans[i], batch->spans[i].tokens);
    pthread_mutex_lock(&b->lock);
    elevator_depart(b->elevator, batch->layer, batch->count, work, batch->seconds, b->clock());
    pthread_mutex_unlock(&b->lock);
}

/* Credits the short jobs with the time that the long batch has had since this was last done. */
static void earn_credit(struct batcher *b, double now)
{
    b->credit = fmin(b->credit + now - b->long_resumed, max_credit);
    b->long_resumed = now;
}

/* Runs a batch that has been gathered, and settles its jobs. */
static void run_batch(struct batcher *b, struct job_batch *taken, const struct batch_runner *runner,
                      double start)
{
    struct layer_batch *batch = &taken->batch;
    bool by_elevator = taken->jobs[0]->ticket.layer;

    drop_abandoned(b, taken, start);
    if (batch->count > 0) {
        taken->running = true;
        runner->run(runner->context, batch);
        taken->running = false;
        batch->seconds = b->clock() - start - (batch->is_long ? b->interlude_seconds : 0);
        runner->count(runner->context, batch);
    }
    if (by_elevator)
        depart(b, batch);
    for (size_t i = 0; i < batch->count; i++) {
        taken->jobs[i]->compute_seconds += batch->seconds;
        settle(b, taken->jobs[i], &batch->spans[i]);
    }
}

bool batcher_run(struct batcher *b, const struct batch_runner *runner)
{
    if (b->short_batch.running)
        return false;

    double start = b->clock();
    if (b->long_batch.running) {
        if (!batcher_has_news(b) && start < b->deadline)
            return false;
        earn_credit(b, start);
    }

    struct job_batch *taken = next_batch(b, start);
    if (taken == &b->long_batch) {
        b->long_resumed = start;
        b->interlude_seconds = 0;
        run_batch(b, taken, runner, start);
        earn_credit(b, b->clock());
    } else if (taken) {
        run_batch(b, taken, runner, start);
        b->long_resumed = b->clock();
        b->interlude_seconds += b->long_resumed - start;
        b->credit -= b->long_resumed - start;
    }
    return taken;
}
