#include "load/run.h"

#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"

static const double progress_seconds = 0.5;

/* One of --concurrency places for a request in flight. */
struct slot {
    struct http_client client; /* opened on first use */
    struct message message;
    double due; /* when the request should have been sent, by clock_now */
    struct slot *next_idle;
};

struct run {
    struct traffic *traffic;
    struct tally *tally;

    struct slot *slots, *idle; /* idle is a stack, so that a light load keeps few connections */
    size_t slot_count, in_flight;

    /* A ring of slot_count requests that were made ahead of time, so that making a body seldom
     * delays sending it. made and sent count the requests put in and taken out. */
    struct message *stock;
    size_t made, sent;

    CURLM *multi;
    int epoll;

    /* Times in seconds, by clock_now. */
    double start, stop; /* of sending */
    double next_due;    /* of the oldest request not yet sent; INFINITY once sending is over */
    double curl_alarm;  /* when libcurl next wants to be called */

    /* The progress line on a terminal, and the totals when it was last shown. */
    bool shows_progress;
    double shown_at;
    size_t shown_answered;
    double shown_latency_ms;
};

static volatile sig_atomic_t interrupted;

void run_interrupt(int signal)
{
    (void)signal;
    interrupted = true;
}

/* libcurl calls this to say which events it wants on a socket. It adds the socket to the run's
 * epoll set, changes its events there, or removes it. */
static int watch_socket(CURL *curl, curl_socket_t socket, int what, void *context, void *unused)
{
    const struct run *run = context;
    struct epoll_event event = {
        .events = (what & CURL_POLL_IN ? EPOLLIN : 0) | (what & CURL_POLL_OUT ? EPOLLOUT : 0),
        .data.fd = socket,
    };

    (void)curl, (void)unused;
    if (what == CURL_POLL_REMOVE)
        epoll_ctl(run->epoll, EPOLL_CTL_DEL, socket, NULL);
    else if (epoll_ctl(run->epoll, EPOLL_CTL_ADD, socket, &event) != 0)
        return epoll_ctl(run->epoll, EPOLL_CTL_MOD, socket, &event);
    return 0;
}

/* libcurl calls this to say when it next wants to be called, which goes into run->curl_alarm. A
 * negative time cancels the alarm. */
static int set_alarm(CURLM *multi, long milliseconds, void *context)
{
    struct run *run = context;

    (void)multi;
    run->curl_alarm = milliseconds < 0 ? INFINITY : clock_now() + 1e-3 * (double)milliseconds;
    return 0;
}

/* Makes the next request, and adds it to the ring run->stock. */
static enum status make_message(struct run *run, struct error *err)
{
    return traffic_next(run->traffic, &run->stock[run->made++ % run->slot_count], err);
}

/* Whether to make another request ahead of time. All the requests in flight may be answered
 * together, by one batch of the daemon's, so the stock should hold a successor for each. None is
 * wanted once sending is over. */
static bool wants_stock(const struct run *run)
{
    return isfinite(run->next_due) && run->made - run->sent < max_size(run->in_flight, 1);
}

/* Starts the next request on an idle slot, opening the slot's client on first use. The request
 * comes from the stock, or is made now if that is empty. Its latency is counted from the time
 * due. */
static enum status send_request(struct run *run, double due, struct error *err)
{
    const struct target *target = run->traffic->target;
    struct slot *slot = run->idle;

    if (!slot->client.curl)
        TRY(client_open(&slot->client, &target->options->endpoint, err));
    if (run->sent == run->made)
        TRY(make_message(run, err));
    struct message *next = &run->stock[run->sent++ % run->slot_count], spent = slot->message;
    slot->message = *next;
    *next = spent;
    slot->due = due;

    TRY(client_prepare(&slot->client, target->layers[slot->message.layer].forward_path,
                       run->traffic->headers, slot->message.body, slot->message.body_bytes, err));
    CURL *curl = slot->client.curl;
    curl_easy_setopt(curl, CURLOPT_PRIVATE, slot);
    CURLMcode code = curl_multi_add_handle(run->multi, curl);
    if (code != CURLM_OK)
        return fail(err, ERR_SYSTEM, "libcurl: %s", curl_multi_strerror(code));
    run->idle = slot->next_idle;
    run->in_flight++;
    return OK;
}

/* Sets when the next request is due: after a random pause, or at once in a flat-out run. */
static void schedule_next(struct run *run)
{
    double rate = run->tally->rate;
    run->next_due = rate > 0 ? run->next_due + traffic_pause(run->traffic) / rate : clock_now();
}

/* Stops sending now, and marks the run as ended early. */
static void cut_short(struct run *run)
{
    run->tally->cut_short = true;
    run->stop = fmin(run->stop, clock_now());
}

/* Sends each request that is due, for as long as a slot is idle. Once the time for sending is over,
 * it counts the requests that are still waiting as never sent. */
static enum status send_due(struct run *run, struct error *err)
{
    bool paced = run->tally->rate > 0;
    double time = clock_now();

    if (!paced && isfinite(run->next_due))
        run->next_due = time;
    while (run->idle && run->next_due < run->stop && (!paced || run->next_due <= time)) {
        TRY(send_request(run, run->next_due, err));
        schedule_next(run);
    }
    if (time >= run->stop) {
        for (; paced && run->next_due < run->stop; schedule_next(run))
            tally_unsent(run->tally, 1000 * (time - run->next_due));
        run->next_due = INFINITY;
    }
    return OK;
}

/* Tallies a finished transfer, which libcurl ended with code, as answered, refused (503) or failed,
 * and keeps the first failure's message. A 4xx, a malformed reply or a closed port also cuts the
 * run short. It returns an error only if memory runs out. */
static enum status record(struct run *run, struct slot *slot, CURLcode code, struct error *err)
{
    struct http_client *client = &slot->client;
    struct request_wait wait = {1000 * (slot->due - run->start), 1000 * (clock_now() - slot->due)};
    struct answered_request answer = {slot->message.layer, run->traffic->experts, wait,
                                      client->queue_ms, client->compute_ms};
    struct error problem;

    enum status status = client_outcome(client, code, &problem);
    if (status == OK)
        status = traffic_read_reply(run->traffic, answer.layer, client->reply, client->reply_bytes,
                                    &problem);
    if (status == OK)
        return tally_answer(run->tally, &answer, err);

    if (status == ERR_BUSY)
        run->tally->refused++;
    else if (run->tally->failed++ == 0)
        run->tally->first_failure = problem;
    /* A 4xx or a closed port would fail every later request too, as fast as it could be sent. */
    if (status == ERR_INVALID || status == ERR_NOT_FOUND || code == CURLE_COULDNT_CONNECT)
        cut_short(run);
    return code == CURLE_OPERATION_TIMEDOUT ? tally_timeout(run->tally, wait, err) : OK;
}

/* Tallies each transfer that has finished, and makes its slot idle. */
static enum status collect_finished(struct run *run, struct error *err)
{
    int left;

    for (const CURLMsg *done; (done = curl_multi_info_read(run->multi, &left));) {
        struct slot *slot;
        curl_easy_getinfo(done->easy_handle, CURLINFO_PRIVATE, &slot);
        TRY(record(run, slot, done->data.result, err));
        curl_multi_remove_handle(run->multi, slot->client.curl);
        slot->next_idle = run->idle;
        run->idle = slot;
        run->in_flight--;
    }
    return OK;
}

/* Sleeps until a socket is ready, or a request, libcurl's timer or the progress line is due. It
 * waits with ppoll because epoll_wait's whole milliseconds would make requests late. */
static void wait_for_work(const struct run *run)
{
    double until = fmin(run->curl_alarm, run->shown_at + progress_seconds);

    if (isfinite(run->next_due))
        until = fmin(until, run->idle ? fmin(run->next_due, run->stop) : run->stop);
    double seconds = until - clock_now();
    if (seconds > 0)
        ppoll(&(struct pollfd){.fd = run->epoll, .events = POLLIN}, 1,
              &(struct timespec){.tv_nsec = (long)(1e9 * seconds)}, NULL);
}

/* Lets libcurl handle the ready sockets and its timer. Sets *quiet if there was nothing to do. */
static enum status drive_curl(struct run *run, bool *quiet, struct error *err)
{
    struct epoll_event events[64];
    int ready = epoll_wait(run->epoll, events, COUNT_OF(events), 0), running;
    CURLMcode code = CURLM_OK;

    for (int i = 0; i < ready && code == CURLM_OK; i++) {
        int what = (events[i].events & EPOLLIN ? CURL_CSELECT_IN : 0) |
                   (events[i].events & EPOLLOUT ? CURL_CSELECT_OUT : 0);
        code = curl_multi_socket_action(run->multi, events[i].data.fd, what, &running);
    }
    bool alarm = run->curl_alarm <= clock_now();
    *quiet = ready <= 0 && !alarm;
    if (code == CURLM_OK && alarm) {
        run->curl_alarm = INFINITY;
        code = curl_multi_socket_action(run->multi, CURL_SOCKET_TIMEOUT, 0, &running);
    }
    return code == CURLM_OK ? OK : fail(err, ERR_SYSTEM, "libcurl: %s", curl_multi_strerror(code));
}

/* At most every half second, rewrites the progress line on stderr, if that is a terminal. The
 * line's throughput and mean latency are those since the last update. */
static void show_progress(struct run *run)
{
    const struct tally *tally = run->tally;
    double time = clock_now(), answered = (double)(tally->answered - run->shown_answered);

    if (time < run->shown_at + progress_seconds)
        return;
    if (run->shows_progress)
        fprintf(
            stderr,
            "\r%4.0f s  %.0f tokens/s  mean %.1f ms  %zu in flight  %zu refused  %zu failed\033[K",
            time - run->start, answered * tally->target->options->tokens / (time - run->shown_at),
            (tally->answers->sum_ms - run->shown_latency_ms) / fmax(answered, 1), run->in_flight,
            tally->refused, tally->failed);
    run->shown_at = time;
    run->shown_answered = tally->answered;
    run->shown_latency_ms = tally->answers->sum_ms;
}

/* Sends requests and tallies their replies, until the time is over and none is in flight. */
static enum status loop(struct run *run, struct error *err)
{
    run->start = run->next_due = run->shown_at = clock_now();
    run->stop = run->start + run->traffic->target->options->duration;
    schedule_next(run);
    for (;;) {
        if (interrupted)
            cut_short(run);
        TRY(send_due(run, err));
        if (run->in_flight == 0 && !isfinite(run->next_due))
            return OK;
        if (!wants_stock(run))
            wait_for_work(run);
        bool quiet;
        TRY(drive_curl(run, &quiet, err));
        if (quiet && wants_stock(run))
            TRY(make_message(run, err));
        TRY(collect_finished(run, err));
        show_progress(run);
    }
}

/* Sets up the slots and libcurl, runs the loop, and completes the tally. */
static enum status measure(struct run *run, struct error *err)
{
    size_t slot_count = run->slot_count;

    if (!run->slots || !run->stock || !run->multi || run->epoll < 0)
        return fail(err, ERR_SYSTEM, "cannot prepare %zu connections: %m", slot_count);
    for (size_t i = 1; i < slot_count; i++)
        run->slots[i - 1].next_idle = &run->slots[i];
    run->idle = run->slots;
    curl_multi_setopt(run->multi, CURLMOPT_MAXCONNECTS, (long)slot_count);
    curl_multi_setopt(run->multi, CURLMOPT_SOCKETFUNCTION, watch_socket);
    curl_multi_setopt(run->multi, CURLMOPT_SOCKETDATA, run);
    curl_multi_setopt(run->multi, CURLMOPT_TIMERFUNCTION, set_alarm);
    curl_multi_setopt(run->multi, CURLMOPT_TIMERDATA, run);

    clock_t cpu_before = clock();
    enum status status = loop(run, err);
    run->tally->seconds = clock_now() - run->start;
    run->tally->cpu_seconds = (double)(clock() - cpu_before) / CLOCKS_PER_SEC;
    tally_finish(run->tally, 1000 * (run->stop - run->start));
    if (run->shows_progress)
        fputs("\r\033[K", stderr);
    return status;
}

enum status run_load(struct traffic *traffic, double rate, struct tally *tally, struct error *err)
{
    TRY(tally_start(tally, traffic->target, rate, err));

    size_t slot_count = traffic->target->options->concurrency;
    struct run run = {
        .traffic = traffic,
        .tally = tally,
        .slots = calloc(slot_count, sizeof *run.slots),
        .slot_count = slot_count,
        .stock = calloc(slot_count, sizeof *run.stock),
        .multi = curl_multi_init(),
        .epoll = epoll_create1(EPOLL_CLOEXEC),
        .curl_alarm = INFINITY,
        .shows_progress = isatty(STDERR_FILENO),
    };
    enum status status = measure(&run, err);

    for (size_t i = 0; run.slots && run.stock && i < slot_count; i++) {
        client_close(&run.slots[i].client);
        free(run.slots[i].message.body);
        free(run.stock[i].body);
    }
    curl_multi_cleanup(run.multi);
    close(run.epoll);
    free(run.stock);
    free(run.slots);
    return status;
}
