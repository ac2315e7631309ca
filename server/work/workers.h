/* workers.h - threads that parse and print large bodies, which would otherwise hold up every
 * other connection of an HTTP thread. */
#pragma once

#include "base/compiler.h"

struct task {
    void (*run)(struct task *task);
    struct task *next;
};

struct workers;

struct workers *workers_start(size_t cpus); /* NULL on failure */

/* Tasks start in the order given. Once the workers have stopped, the caller runs the task. */
void workers_submit(struct workers *workers, struct task *task);

typedef void piece_runner(void *context, size_t piece);

/* Runs pieces 0 to count - 1 on the calling thread and on any workers that are idle, and returns
 * when all have run. workers may be NULL. */
void workers_share(struct workers *workers, size_t count, piece_runner *run, void *context);

/* Returns when every task given so far has run. */
void workers_stop(struct workers *workers);

void workers_destroy(struct workers *workers);
