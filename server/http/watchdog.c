#include "server/http/watchdog.h"

#include <errno.h>
#include <fcntl.h>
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
    int hangups; /* an epoll set that lists the sockets whose clients have finished sending */
    pthread_t thread;
    atomic_bool stopping;
    char discarded[DISCARD_BYTES];

    pthread_mutex_t lock; /* keeps a socket from being closed while it is shut down */
    bool ticking;
    size_t count, end, lingering, max_lingering;
    struct watch watches[]; /* indexed by descriptor; only those below end have been used */
};

/* Sets the period of the timer that wakes the thread to check the deadlines; 0 stops it. */
static void tick_every(struct watchdog *dog, long nanoseconds)
{
    struct itimerspec period = {{0, nanoseconds}, {0, nanoseconds}};

    timerfd_settime(dog->timer, 0, &period, NULL);
    dog->ticking = nanoseconds;
}

/* Starts watching a socket, and starts the timer if it is off. The caller holds the lock. */
static void add_locked(struct watchdog *dog, int fd, bool lingering)
{
    struct watch *watch = &dog->watches[fd];

    watch->expired = false;
    watch->in_use = true;
    watch->lingering = lingering;
    dog->count++;
    dog->lingering += lingering;
    dog->end = max_size(dog->end, (size_t)fd + 1);
    if (!dog->ticking)
        tick_every(dog, TICK_NS);
}

void watchdog_add(struct watchdog *dog, int fd)
{
    struct epoll_event hangup = {.events = EPOLLRDHUP, .data.fd = fd};

    epoll_ctl(dog->hangups, EPOLL_CTL_ADD, fd, &hangup);
    pthread_mutex_lock(&dog->lock);
    add_locked(dog, fd, false);
    pthread_mutex_unlock(&dog->lock);
}

void watchdog_remove(struct watchdog *dog, int fd)
{
    epoll_ctl(dog->hangups, EPOLL_CTL_DEL, fd, NULL);
    pthread_mutex_lock(&dog->lock);
    dog->watches[fd].in_use = false;
    dog->count--;
    dog->lingering -= dog->watches[fd].lingering;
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
    if (copy >= 0 && watch_for_input(dog, copy)) {
        watchdog_set(dog, copy, deadline);
        add_locked(dog, copy, true);
    } else if (copy >= 0) {
        close(copy);
    }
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

/* Shuts down every socket that is past its deadline. The caller holds the lock. */
static void shut_down_overdue(struct watchdog *dog)
{
    double now = clock_now();

    for (size_t fd = 0; fd < dog->end; fd++) {
        struct watch *watch = &dog->watches[fd];
        if (watch->in_use && watch->deadline < now && !atomic_exchange(&watch->expired, true))
            shutdown((int)fd, SHUT_RDWR);
    }
}

/* libmicrohttpd stops reading after a short read, so it misses the end of a stream that arrives
 * together with the last bytes. An abandoned upload would then hold its memory until its deadline.
 * Shutting the reading side of such a socket loses no bytes, and makes epoll report it again. The
 * caller holds the lock. */
static void repeat_hangups(struct watchdog *dog)
{
    struct epoll_event events[1024];
    int count = epoll_wait(dog->hangups, events, COUNT_OF(events), 0);

    for (int i = 0; i < count; i++)
        shutdown(events[i].data.fd, SHUT_RD);
}

/* Checks the sockets, and stops the timer if there are none. */
static void on_tick(struct watchdog *dog)
{
    uint64_t ticks;

    if (read(dog->timer, &ticks, sizeof ticks) < 0)
        return;
    pthread_mutex_lock(&dog->lock);
    shut_down_overdue(dog);
    repeat_hangups(dog);
    if (dog->count == 0 && !dog->stopping)
        tick_every(dog, 0);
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
            on_tick(dog);
        else
            discard_input(dog, event.data.fd);
    }
    return NULL;
}

/* Closes the remaining sockets and the watchdog's own descriptors, and frees the watchdog. Its
 * thread must not be running. */
static void destroy(struct watchdog *dog)
{
    for (size_t fd = 0; fd < dog->end; fd++)
        if (dog->watches[fd].in_use)
            close((int)fd);
    close(dog->epoll);
    close(dog->timer);
    close(dog->hangups);
    free(dog);
}

struct watchdog *watchdog_start(size_t max_files, size_t max_lingering)
{
    struct watchdog *dog = calloc(1, sizeof *dog + max_files * sizeof(struct watch));

    if (!dog)
        return NULL;
    dog->max_lingering = max_lingering;
    dog->epoll = epoll_create1(EPOLL_CLOEXEC);
    dog->hangups = epoll_create1(EPOLL_CLOEXEC);
    dog->timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    pthread_mutex_init(&dog->lock, NULL);
    if (dog->hangups >= 0 && watch_for_input(dog, dog->timer) &&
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
    tick_every(dog, 1000 * 1000);
    pthread_mutex_unlock(&dog->lock);
    pthread_join(dog->thread, NULL);
    destroy(dog);
}
