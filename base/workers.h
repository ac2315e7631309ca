/* workers.h - a pool of threads that decode and encode large bodies. On an HTTP thread, that work
 * would hold up all the thread's other connections while the other cores sat idle. */
#pragma once

#include "base/compiler.h"

struct worker_task {
    void (*run)(struct worker_task *task);
    struct worker_task *next;
};

struct workers;

/* Starts a pool of 4 + cpus / 2 threads, but at most 32. Returns NULL on failure. */
struct workers *workers_start(size_t cpus);

/* Queues a task. Tasks start in the order given. Once the pool has stopped, the task runs at once,
 * on the caller's thread. */
void workers_submit(struct workers *workers, struct worker_task *task);

enum { MAX_PIECES = 64 };

/* The number of pieces, from 1 to MAX_PIECES, to cut some work into. A piece smaller than `least`
 * would not repay waking a thread. */
static inline size_t pieces_for(size_t work, size_t least)
{
    return min_size(max_size(work / least, 1), MAX_PIECES);
}

typedef void piece_runner(void *context, size_t piece);

/* Runs pieces 0 to count - 1 on the calling thread and on any workers that are idle, and returns
 * when all have run. workers may be NULL. */
void workers_share(struct workers *workers, size_t count, piece_runner *run, void *context);

/* Runs the tasks that are still queued, and then ends the pool's threads. */
void workers_stop(struct workers *workers);

/* Stops the pool and frees it. NULL is ignored. */
void workers_destroy(struct workers *workers);
