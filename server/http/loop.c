/* An HTTP thread sleeps in an epoll set of its own, so an idle connection costs it nothing:
 *
 *     loop->epoll -+- libmicrohttpd's epoll set, with the connections that it serves
 *                  +- the inbox's bell, for calls that other threads hand back
 *                  +- the epoll set of the TLS handshakes that wait for their clients
 *                  +- the listening socket, which wakes only one of the threads
 *                  +- each new socket, until its first byte arrives
 *
 * libmicrohttpd only ever runs without waiting. Its own loop reads 128 events at a time, and after
 * a full 128 it waits for more before it serves any, so it would sleep on ready connections.
 */
#include "server/http/loop.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"

struct loop {
    struct loops *all;
    struct exchanges exchanges;
    struct inbox inbox;
    struct handshakes handshakes;
    struct MHD_Daemon *daemon;
    int epoll, daemon_epoll;

    atomic_size_t connections; /* all that were adopted and are still open */
    size_t served;             /* the part of those that libmicrohttpd has been given */

    pthread_t thread;
    bool running;
    struct error complaint; /* libmicrohttpd's first error message */
};

struct loops {
    int listener;
    pthread_mutex_t accepting; /* so that two threads cannot both take the last vacancy */
    atomic_bool stopping;
    size_t max_connections, count;
    struct loop list[];
};

/* Adds fd to the loop's epoll set. Returns false on failure. */
static bool watch(struct loop *loop, int fd, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.fd = fd};

    return epoll_ctl(loop->epoll, EPOLL_CTL_ADD, fd, &event) == 0;
}

/* Gives a loop a socket that has just been accepted, and starts its --header-seconds. Any thread
 * may call this. */
static void adopt(struct loop *loop, int fd)
{
    struct watchdog *watchdog = loop->exchanges.watchdog;

    loop->connections++;
    watchdog_set(watchdog, fd, clock_now() + loop->exchanges.service->options->header_seconds);
    watchdog_add(watchdog, fd);
    if (watch(loop, fd, EPOLLIN))
        return;
    watchdog_remove(watchdog, fd);
    close(fd);
    loop->connections--;
}

/* The loop with the fewest connections, or NULL if no more may be open. The caller's own loop wins
 * a tie, since its thread is awake already. */
static struct loop *least_loaded(struct loop *own)
{
    struct loops *all = own->all;
    struct loop *best = own;
    size_t open = 0;

    for (struct loop *loop = all->list; loop < all->list + all->count; loop++) {
        open += loop->connections;
        if (loop->connections < best->connections)
            best = loop;
    }
    return open < all->max_connections ? best : NULL;
}

/* Accepts the clients that wait, as far as there is room. The listener is edge-triggered, so the
 * rest are tried again when another client arrives or a connection closes. */
static void accept_waiting(struct loop *own)
{
    pthread_mutex_lock(&own->all->accepting);
    for (struct loop *loop; (loop = least_loaded(own));) {
        int fd = accept4(own->all->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd >= 0)
            adopt(loop, fd);
        else if (errno != ECONNABORTED)
            break;
    }
    pthread_mutex_unlock(&own->all->accepting);
}

/* Gives libmicrohttpd a new socket that has become readable. The library closes a socket that it
 * cannot take, so the watchdog lets go of it until on_connection reports success. */
static void begin_serving(struct loop *loop, int fd)
{
    const struct sockaddr anyone = {.sa_family = AF_UNSPEC};

    epoll_ctl(loop->epoll, EPOLL_CTL_DEL, fd, NULL);
    watchdog_remove(loop->exchanges.watchdog, fd);
    loop->served++;
    MHD_add_connection(loop->daemon, fd, &anyone, sizeof anyone);
}

/* Sleeps until something happens, unless there is work already. New sockets and handshakes that can
 * go on are passed to libmicrohttpd. */
static void await_events(struct loop *loop)
{
    struct epoll_event events[64];
    MHD_UNSIGNED_LONG_LONG timeout; /* the watchdog keeps the deadlines, so this can only be 0 */
    bool idle = MHD_get_timeout(loop->daemon, &timeout) == MHD_NO && inbox_may_sleep(&loop->inbox);
    int count = epoll_wait(loop->epoll, events, COUNT_OF(events), idle ? -1 : 0);

    for (int i = 0; i < count; i++) {
        int fd = events[i].data.fd;
        if (fd == loop->all->listener)
            accept_waiting(loop);
        else if (fd == loop->handshakes.epoll)
            handshakes_resume_ready(&loop->handshakes);
        else if (fd != loop->inbox.bell && fd != loop->daemon_epoll)
            begin_serving(loop, fd);
    }
}

/* Resumes the calls in the inbox, and has libmicrohttpd take one step on every connection that is
 * ready. If connections have closed, it accepts others in their place. */
static void serve_ready(struct loop *loop)
{
    for (struct letter *letter = inbox_take(&loop->inbox); letter; letter = letter->next)
        MHD_resume_connection(letter->connection);
    MHD_run(loop->daemon);

    size_t open =
        MHD_get_daemon_info(loop->daemon, MHD_DAEMON_INFO_CURRENT_CONNECTIONS)->num_connections;
    if (open < loop->served) {
        loop->connections -= loop->served - open;
        loop->served = open;
        accept_waiting(loop);
    }
}

/* An HTTP thread. It leaves no connection suspended, since MHD_stop_daemon would abort. */
static void *run(void *context)
{
    struct loop *loop = context;

    while (!loop->all->stopping) {
        await_events(loop);
        serve_ready(loop);
        handshakes_suspend(&loop->handshakes);
    }
    handshakes_resume_all(&loop->handshakes);
    do
        serve_ready(loop);
    while (loop->inbox.newest);
    return NULL;
}

/* Keeps libmicrohttpd's first message, to explain a failure to start. Its later messages repeat
 * what exchange.c logs, so they are dropped. */
PRINTF(2, 0) static void on_complaint(void *context, const char *format, va_list arguments)
{
    struct error *complaint = context;

    if (*complaint->message)
        return;
    vsnprintf(complaint->message, sizeof complaint->message, format, arguments);
    complaint->message[strcspn(complaint->message, "\n")] = '\0';
}

/* Starts an instance of libmicrohttpd that has no thread, listener or connection limit of its own.
 * Returns NULL on failure. */
static struct MHD_Daemon *start_daemon(struct exchanges *exchanges, struct error *complaint)
{
    const struct certificate *certificate = exchanges->certificate;
    struct MHD_OptionItem tls[] = {
        {MHD_OPTION_HTTPS_MEM_CERT, 0, certificate ? certificate_chain_text(certificate) : NULL},
        {MHD_OPTION_HTTPS_MEM_KEY, 0, certificate ? certificate_key_text(certificate) : NULL},
        {MHD_OPTION_HTTPS_PRIORITIES, 0, "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1"},
        {MHD_OPTION_END, 0, NULL},
    };

    // clang-format off
    return MHD_start_daemon(
        MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET | MHD_ALLOW_SUSPEND_RESUME | MHD_USE_ERROR_LOG |
            (certificate ? MHD_USE_TLS : 0),
        0, NULL, NULL, on_request, exchanges,
        MHD_OPTION_EXTERNAL_LOGGER, on_complaint, complaint,
        MHD_OPTION_URI_LOG_CALLBACK, on_first_line, exchanges,
        MHD_OPTION_NOTIFY_COMPLETED, on_request_end, exchanges,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, exchanges,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)INT_MAX,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_BYTES,
        MHD_OPTION_ARRAY, certificate ? tls : &tls[COUNT_OF(tls) - 1],
        MHD_OPTION_END);
    // clang-format on
}

/* Opens a loop's descriptors and its instance of libmicrohttpd, but starts no thread. */
static enum status open_loop(struct loop *loop, const struct exchanges *shared, struct error *err)
{
    loop->exchanges = *shared;
    loop->exchanges.inbox = &loop->inbox;
    loop->exchanges.handshakes = &loop->handshakes;
    loop->epoll = epoll_create1(EPOLL_CLOEXEC);
    loop->handshakes.epoll = epoll_create1(EPOLL_CLOEXEC);
    loop->inbox.bell = eventfd(0, EFD_CLOEXEC);
    loop->daemon = start_daemon(&loop->exchanges, &loop->complaint);
    if (!loop->daemon)
        return fail(err, ERR_SYSTEM, "cannot start the HTTP server: %s", loop->complaint.message);

    loop->daemon_epoll = MHD_get_daemon_info(loop->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    if (watch(loop, loop->daemon_epoll, EPOLLIN) && watch(loop, loop->handshakes.epoll, EPOLLIN) &&
        watch(loop, loop->inbox.bell, EPOLLIN | EPOLLET) &&
        watch(loop, loop->all->listener, EPOLLIN | EPOLLET | EPOLLEXCLUSIVE))
        return OK;
    return fail(err, ERR_SYSTEM, "out of files or memory while starting the HTTP server");
}

enum status loops_start(const struct exchanges *shared, int listener, size_t count,
                        size_t max_connections, struct loops **loops, struct error *err)
{
    struct loops *all = *loops = calloc(1, sizeof *all + count * sizeof *all->list);

    if (!all)
        return out_of_memory(err);
    all->listener = listener;
    all->max_connections = max_connections;
    pthread_mutex_init(&all->accepting, NULL);
    while (all->count < count) {
        struct loop *loop = &all->list[all->count++];
        loop->all = all;
        TRY(open_loop(loop, shared, err));
    }
    for (struct loop *loop = all->list; loop < all->list + count; loop++) {
        loop->running = pthread_create(&loop->thread, NULL, run, loop) == 0;
        if (!loop->running)
            return fail(err, ERR_SYSTEM, "cannot start a thread");
    }
    return OK;
}

void loops_stop(struct loops *all)
{
    if (!all)
        return;
    all->stopping = true;
    for (struct loop *loop = all->list; loop < all->list + all->count && loop->running; loop++) {
        inbox_ring(&loop->inbox);
        pthread_join(loop->thread, NULL);
    }
    for (struct loop *loop = all->list; loop < all->list + all->count; loop++) {
        MHD_stop_daemon(loop->daemon);
        close(loop->epoll);
        close(loop->handshakes.epoll);
        close(loop->inbox.bell);
    }
    free(all);
}
