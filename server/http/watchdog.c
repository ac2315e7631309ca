#include "server/http/watchdog.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/compiler.h"

enum { TICK_NS = 500 * 1000 * 1000, DISCARD_BYTES = 256 << 10 };

struct watch {
    _Atomic double deadline;
    atomic_bool expired;
    bool in_use, lingering;
};

struct watchdog {
    int epoll, timer;
    pthread_t thread;
    atomic_bool stopping;
    char discarded[DISCARD_BYTES];

    pthread_mutex_t lock; /* keeps a socket from being closed while it is shut down */
    size_t count, end, lingering, max_lingering;
    struct watch watches[]; /* indexed by descriptor; only those below end have been used */
};

/* Sets the period of the timer that wakes the thread to check the deadlines; 0 stops it. */
static void tick_every(struct watchdog *dog, long nanoseconds)
{
    struct itimerspec period = {{0, nanoseconds}, {0, nanoseconds}};

    timerfd_settime(dog->timer, 0, &period, NULL);
}

/* Starts watching a socket, and starts the timer if it is the only one. The caller holds the
 * lock. */
static void add_locked(struct watchdog *dog, int fd, double deadline, bool lingering)
{
    struct watch *watch = &dog->watches[fd];

    watch->deadline = deadline;
    watch->expired = false;
    watch->in_use = true;
    watch->lingering = lingering;
    dog->lingering += lingering;
    dog->end = max_size(dog->end, (size_t)fd + 1);
    if (dog->count++ == 0)
        tick_every(dog, TICK_NS);
}

void watchdog_add(struct watchdog *dog, int fd)
{
    pthread_mutex_lock(&dog->lock);
    add_locked(dog, fd, INFINITY, false);
    pthread_mutex_unlock(&dog->lock);
}

void watchdog_remove(struct watchdog *dog, int fd)
{
    pthread_mutex_lock(&dog->lock);
    dog->watches[fd].in_use = false;
    dog->lingering -= dog->watches[fd].lingering;
    if (--dog->count == 0)
        tick_every(dog, 0);
    pthread_mutex_unlock(&dog->lock);
}

void watchdog_set(struct watchdog *dog, int fd, double deadline)
{
    dog->watches[fd].deadline = deadline;
}

bool watchdog_expired(struct watchdog *dog, int fd)
{
    return dog->watches[fd].expired;
}

/* Has the watchdog's thread woken whenever fd is readable. Returns false on failure. */
static bool watch_for_input(struct watchdog *dog, int fd)
{
    struct epoll_event readable = {.events = EPOLLIN, .data.fd = fd};

    return epoll_ctl(dog->epoll, EPOLL_CTL_ADD, fd, &readable) == 0;
}

void watchdog_linger(struct watchdog *dog, int fd, double deadline)
{
    pthread_mutex_lock(&dog->lock);
    int copy = dog->lingering < dog->max_lingering ? fcntl(fd, F_DUPFD_CLOEXEC, 0) : -1;
    if (copy >= 0 && watch_for_input(dog, copy))
        add_locked(dog, copy, deadline, true);
    else if (copy >= 0)
        close(copy);
    pthread_mutex_unlock(&dog->lock);
}

/* Throws away what has arrived on a lingering socket. Closes the socket if the client has closed
 * it, or if its deadline has passed. */
static void discard_input(struct watchdog *dog, int fd)
{
    ssize_t size = recv(fd, dog->discarded, DISCARD_BYTES, MSG_DONTWAIT | MSG_TRUNC);
    bool more = size > 0 || (size < 0 && errno == EAGAIN);

    if (more && !watchdog_expired(dog, fd))
        return;
    epoll_ctl(dog->epoll, EPOLL_CTL_DEL, fd, NULL);
    watchdog_remove(dog, fd);
    close(fd);
}

/* On a tick of the timer, shuts down every socket that is past its deadline. */
static void shut_down_overdue(struct watchdog *dog)
{
    double now = clock_now();
    uint64_t ticks;

    if (read(dog->timer, &ticks, sizeof ticks) < 0)
        return;
    pthread_mutex_lock(&dog->lock);
    for (size_t fd = 0; fd < dog->end; fd++) {
        struct watch *watch = &dog->watches[fd];
        if (watch->in_use && watch->deadline < now && !atomic_exchange(&watch->expired, true))
            shutdown((int)fd, SHUT_RDWR);
    }
    pthread_mutex_unlock(&dog->lock);
}

/* The watchdog's thread. It serves the timer and the lingering sockets until watchdog_stop. */
static void *keep_watch(void *context)
{
    struct watchdog *dog = context;
    struct epoll_event event;

    while (!dog->stopping) {
        if (epoll_wait(dog->epoll, &event, 1, -1) != 1)
            continue;
        if (event.data.fd == dog->timer)
            shut_down_overdue(dog);
        else
            discard_input(dog, event.data.fd);
    }
    return NULL;
}

/* Closes the lingering sockets and the watchdog's own descriptors, and frees the watchdog. Its
 * thread must not be running. */
static void destroy(struct watchdog *dog)
{
    for (size_t fd = 0; fd < dog->end; fd++)
        if (dog->watches[fd].in_use && dog->watches[fd].lingering)
            close((int)fd);
    close(dog->epoll);
    close(dog->timer);
    free(dog);
}

struct watchdog *watchdog_start(size_t max_files, size_t max_lingering)
{
    struct watchdog *dog = calloc(1, sizeof *dog + max_files * sizeof(struct watch));

    if (!dog)
        return NULL;
    dog->max_lingering = max_lingering;
    dog->epoll = epoll_create1(EPOLL_CLOEXEC);
    dog->timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    pthread_mutex_init(&dog->lock, NULL);
    if (watch_for_input(dog, dog->timer) &&
        pthread_create(&dog->thread, NULL, keep_watch, dog) == 0)
        return dog;
    destroy(dog);
    return NULL;
}

void watchdog_stop(struct watchdog *dog)
{
    if (!dog)
        return;
    pthread_mutex_lock(&dog->lock);
    dog->stopping = true;
    dog->count++; /* so that the timer stays on until the thread has seen it */
    tick_every(dog, 1000 * 1000);
    pthread_mutex_unlock(&dog->lock);
    pthread_join(dog->thread, NULL);
    destroy(dog);
}
