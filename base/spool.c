#include "base/spool.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { QUEUE_BYTES = 256 << 10, LINE_PATIENCE_MS = 50, FLUSH_PATIENCE_MS = 500 };

struct spool {
    int fd;

    pthread_mutex_t lock;
    pthread_cond_t has_text, wrote;
    size_t accepted, written; /* bytes since the start */

    /* Callers add to one of the two buffers, while the spool's thread writes out the other. */
    char *queue;
    size_t queue_size;
    char buffers[2][QUEUE_BYTES];
};

/* Writes all of the text, blocking for as long as that takes. It gives up silently on an error,
 * such as a reader that has gone. */
static void write_all(int fd, const char *text, const char *end)
{
    while (text < end) {
        ssize_t size = write(fd, text, (size_t)(end - text));
        if (size >= 0)
            text += size;
        else if (errno == EAGAIN) /* whoever shares the descriptor has made it non-blocking */
            poll(&(struct pollfd){fd, POLLOUT, 0}, 1, -1);
        else if (errno != EINTR)
            return;
    }
}

/* Writes the text, which ends with a newline, with one write for each line, so that processes which
 * share a pipe do not split each other's lines. */
static void write_lines(int fd, const char *text, const char *end)
{
    for (const char *next; text < end; text = next) {
        next = (const char *)rawmemchr(text, '\n') + 1;
        write_all(fd, text, next);
    }
}

/* The spool's thread: swaps the two buffers whenever text is queued, and writes out the full
 * one. */
static void *write_forever(void *context)
{
    struct spool *spool = context;

    pthread_mutex_lock(&spool->lock);
    for (;;) {
        while (spool->queue_size == 0)
            pthread_cond_wait(&spool->has_text, &spool->lock);

        const char *text = spool->queue;
        size_t size = spool->queue_size;
        spool->queue = spool->buffers[text == spool->buffers[0]];
        spool->queue_size = 0;

        pthread_mutex_unlock(&spool->lock);
        write_lines(spool->fd, text, text + size);
        pthread_mutex_lock(&spool->lock);
        spool->written += size;
        pthread_cond_broadcast(&spool->wrote);
    }
    return NULL;
}

struct spool *spool_start(int fd)
{
    struct spool *spool = calloc(1, sizeof *spool);
    pthread_t thread;

    if (!spool)
        return NULL;
    spool->fd = fd;
    spool->queue = spool->buffers[0];
    pthread_mutex_init(&spool->lock, NULL);
    pthread_cond_init(&spool->has_text, NULL);
    pthread_cond_init(&spool->wrote, NULL);
    if (pthread_create(&thread, NULL, write_forever, spool) != 0) {
        free(spool);
        return NULL;
    }
    pthread_detach(thread);
    return spool;
}

/* Waits until all the text accepted so far has been written, or the time is up. The caller holds
 * the lock. */
static void await_written(struct spool *spool, long milliseconds)
{
    const long billion = 1000L * 1000 * 1000;
    size_t goal = spool->accepted;
    struct timespec deadline;

    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_nsec += milliseconds * 1000 * 1000;
    deadline.tv_sec += deadline.tv_nsec / billion;
    deadline.tv_nsec %= billion;
    while (spool->written < goal &&
           pthread_cond_clockwait(&spool->wrote, &spool->lock, CLOCK_MONOTONIC, &deadline) == 0)
        continue;
}

bool spool_line(struct spool *spool, const char *text)
{
    size_t size = strlen(text) + 1;

    pthread_mutex_lock(&spool->lock);
    bool fits = size <= QUEUE_BYTES - spool->queue_size;
    bool was_idle = spool->written == spool->accepted;
    if (fits) {
        *stpcpy(spool->queue + spool->queue_size, text) = '\n';
        spool->queue_size += size;
        spool->accepted += size;
        pthread_cond_signal(&spool->has_text);
        if (was_idle)
            await_written(spool, LINE_PATIENCE_MS);
    }
    pthread_mutex_unlock(&spool->lock);
    return fits;
}

void spool_flush(struct spool *spool)
{
    pthread_mutex_lock(&spool->lock);
    await_written(spool, FLUSH_PATIENCE_MS);
    pthread_mutex_unlock(&spool->lock);
}
