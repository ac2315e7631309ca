#include "server/workers.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

struct workers {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct task *first, *last;
    bool stopped;

    size_t count;
    pthread_t threads[];
};

static struct task *next_task(struct workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    while (!workers->first && !workers->stopped)
        pthread_cond_wait(&workers->changed, &workers->lock);
    struct task *task = workers->first;
    if (task)
        workers->first = task->next;
    pthread_mutex_unlock(&workers->lock);
    return task;
}

static void *work(void *workers)
{
    for (struct task *task; (task = next_task(workers));)
        task->run(task);
    return NULL;
}

struct workers *workers_start(size_t threads)
{
    struct workers *workers = calloc(1, sizeof *workers + threads * sizeof(pthread_t));

    if (!workers)
        return NULL;
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->changed, NULL);
    for (; workers->count < threads; workers->count++)
        if (pthread_create(&workers->threads[workers->count], NULL, work, workers) != 0) {
            workers_destroy(workers);
            return NULL;
        }
    return workers;
}

void workers_submit(struct workers *workers, struct task *task)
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
