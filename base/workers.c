#include "base/workers.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

/* One call of workers_share: count pieces, which any thread may start. */
struct shared_pieces {
    piece_runner *run;
    void *context;
    size_t count, started, finished;
};

struct workers {
    pthread_mutex_t lock;
    pthread_cond_t changed, share_finished;
    struct worker_task *first, *last;
    struct shared_pieces *share; /* the latest that has pieces left to start, or NULL */
    bool stopped;

    size_t most_sharing, count;
    pthread_t threads[];
};

/* Runs the first queued task. The caller holds the lock, which is released while the task runs. */
static void run_task(struct workers *workers)
{
    struct worker_task *task = workers->first;

    workers->first = task->next;
    pthread_mutex_unlock(&workers->lock);
    task->run(task);
    pthread_mutex_lock(&workers->lock);
}

/* Runs a share's next piece. The caller holds the lock, which is released while the piece runs. */
static void run_piece(struct workers *workers, struct shared_pieces *share)
{
    size_t piece = share->started++;

    if (share->started == share->count && workers->share == share)
        workers->share = NULL;
    pthread_mutex_unlock(&workers->lock);
    share->run(share->context, piece);
    pthread_mutex_lock(&workers->lock);
    if (++share->finished == share->count)
        pthread_cond_broadcast(&workers->share_finished);
}

/* A worker's thread: runs queued tasks first, and helps with shared pieces otherwise, until it is
 * stopped and the queue is empty. */
static void *work(void *context)
{
    struct workers *workers = context;

    pthread_mutex_lock(&workers->lock);
    while (workers->first || !workers->stopped) {
        if (workers->first)
            run_task(workers);
        else if (workers->share)
            run_piece(workers, workers->share);
        else
            pthread_cond_wait(&workers->changed, &workers->lock);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

struct workers *workers_start(size_t cpus)
{
    /* There are more threads than the memory budget has room for bodies of the largest size. So
     * even when it is full of those, a thread is free for a small body. */
    size_t threads = min_size(4 + cpus / 2, 32);
    struct workers *workers = calloc(1, sizeof *workers + threads * sizeof(pthread_t));

    if (!workers)
        return NULL;
    workers->most_sharing = min_size(cpus, threads);
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->changed, NULL);
    pthread_cond_init(&workers->share_finished, NULL);
    for (; workers->count < threads; workers->count++)
        if (pthread_create(&workers->threads[workers->count], NULL, work, workers) != 0) {
            workers_destroy(workers);
            return NULL;
        }
    return workers;
}

void workers_submit(struct workers *workers, struct worker_task *task)
{
    task->next = NULL;
    pthread_mutex_lock(&workers->lock);
    bool stopped = workers->stopped;
    if (!stopped) {
        *(workers->first ? &workers->last->next : &workers->first) = task;
        workers->last = task;
    }
    pthread_mutex_unlock(&workers->lock);
    if (stopped)
        task->run(task);
    else
        pthread_cond_signal(&workers->changed);
}

void workers_share(struct workers *workers, size_t count, piece_runner *run, void *context)
{
    struct shared_pieces share = {run, context, count, 0, 0};

    if (!workers || count <= 1) {
        for (size_t piece = 0; piece < count; piece++)
            run(context, piece);
        return;
    }

    pthread_mutex_lock(&workers->lock);
    workers->share = &share; /* the caller of any older share finishes it alone */
    for (size_t i = 1; i < min_size(count, workers->most_sharing); i++)
        pthread_cond_signal(&workers->changed);
    while (share.started < count)
        run_piece(workers, &share);
    while (share.finished < count)
        pthread_cond_wait(&workers->share_finished, &workers->lock);
    pthread_mutex_unlock(&workers->lock);
}

void workers_stop(struct workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    workers->stopped = true;
    pthread_cond_broadcast(&workers->changed);
    pthread_mutex_unlock(&workers->lock);
    while (workers->count)
        pthread_join(workers->threads[--workers->count], NULL);
}

void workers_destroy(struct workers *workers)
{
    if (workers)
        workers_stop(workers);
    free(workers);
}
