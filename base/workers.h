/* workers.h - threads that decode and encode large bodies, which would otherwise hold up every
 * other connection of an HTTP thread, while the cores idle. */
#pragma once

#include "base/compiler.h"

struct worker_task {
    void (*run)(struct worker_task *task);
    struct worker_task *next;
};

struct workers;

struct workers *workers_start(size_t cpus); /* NULL on failure */

/* Tasks start in the order given. Once the workers have stopped, the caller runs the task. */
void workers_submit(struct workers *workers, struct worker_task *task);

enum { MAX_PIECES = 64 };

/* Into how many pieces to cut some work, when less than worth is not worth waking a thread for. */
static inline size_t pieces_for(size_t work, size_t worth)
{
    return min_size(max_size(work / worth, 1), MAX_PIECES);
}

typedef void piece_runner(void *context, size_t piece);

/* Runs pieces 0 to count - 1 on the calling thread and on any workers that are idle, and returns
 * when all have run. workers may be NULL. */
void workers_share(struct workers *workers, size_t count, piece_runner *run, void *context);

/* Returns when every task given so far has run. */
void workers_stop(struct workers *workers);

void workers_destroy(struct workers *workers);
