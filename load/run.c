#include "load/run.h"

#include <math.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "load/reply.h"

static const double progress_seconds = 0.5;

static volatile sig_atomic_t interrupted;

void run_interrupt(int signal)
{
    (void)signal;
    interrupted = true;
}

/* Stops sending now, and marks the run as ended early. */
static void cut_short(struct run *run)
{
    run->tally->cut_short = true;
    run->stop = fmin(run->stop, clock_now());
}

/* At most every half second, rewrites the progress line on stderr, if that is a terminal. The
 * line's throughput and mean latency are those since the last update. */
static void show_progress(struct run *run)
{
    const struct tally *tally = run->tally;
    double time = clock_now(), answered = (double)(tally->answered - run->shown_answered);
    double tokens = tally->streams ? tally->generation.tokens : (double)tally->tokens;

    if (time < run->shown_at + progress_seconds)
        return;
    if (run->shows_progress)
        fprintf(stderr,
                "\r%4.0f s  %.0f %s tokens/s  %.1f ms a call  %zu in flight  %zu refused  "
                "%zu failed\033[K",
                time - run->start, (tokens - run->shown_tokens) / (time - run->shown_at),
                tally->streams ? "generated" : "layer",
                (tally->answers->sum_ms - run->shown_latency_ms) / fmax(answered, 1),
                run->connections.in_flight, tally->refused, tally->failed);
    run->shown_at = time;
    run->shown_tokens = tokens;
    run->shown_answered = tally->answered;
    run->shown_latency_ms = tally->answers->sum_ms;
}

enum status run_wait(struct run *run, double until, bool *quiet, struct error *err)
{
    TRY(connections_wait(&run->connections, fmin(until, run->shown_at + progress_seconds), quiet,
                         err));
    if (interrupted)
        cut_short(run);
    show_progress(run);
    return OK;
}

enum status run_record(struct run *run, struct connection *connection, bool *answered,
                       struct error *err)
{
    struct http_client *client = &connection->client;
    struct message *message = &connection->message;
    struct request_wait wait = {1000 * (connection->due - run->start),
                                1000 * (clock_now() - connection->due)};
    struct error problem;

    enum status status = client_outcome(client, client->code, &problem);
    if (status == OK)
        status =
            reply_read(run->traffic->target, message, client->reply, client->reply_bytes, &problem);
    *answered = status == OK;
    if (status == OK)
        return tally_answer(run->tally,
                            &(struct answered_request){message->call.layer, message->call.tokens,
                                                       message->experts, wait, client->queue_ms,
                                                       client->compute_ms},
                            err);

    if (status == ERR_BUSY)
        run->tally->refused++;
    else if (run->tally->failed++ == 0)
        run->tally->first_failure = problem;
    /* A 4xx or a closed port would fail every later request too, as fast as it could be sent. */
    if (status == ERR_INVALID || status == ERR_NOT_FOUND || client->code == CURLE_COULDNT_CONNECT)
        cut_short(run);
    return client->code == CURLE_OPERATION_TIMEDOUT ? tally_timeout(run->tally, wait, err) : OK;
}

/* Runs the schedule, and notes in the tally how long that took and how the daemon batched. */
static enum status measure(run_schedule *schedule, struct run *run, struct error *err)
{
    struct tally *tally = run->tally;
    struct batch_counts before = target_batch_counts(tally->target);
    clock_t cpu_before = clock();

    run->start = run->shown_at = clock_now();
    run->stop = run->start + tally->target->options->duration;
    enum status status = schedule(run, err);
    tally->seconds = clock_now() - run->start;
    tally->sending_seconds = run->stop - run->start;
    tally->cpu_seconds = (double)(clock() - cpu_before) / CLOCKS_PER_SEC;
    if (run->shows_progress)
        fputs("\r\033[K", stderr);

    struct batch_counts after = target_batch_counts(tally->target);
    double mean = (after.requests - before.requests) / (after.batches - before.batches);
    tally->requests_per_batch = mean >= 1 ? mean : NAN; /* a proxy may have asked two daemons */
    tally_finish(tally);
    return status;
}

enum status run_test(run_schedule *schedule, size_t connections, struct traffic *traffic,
                     struct tally *tally, struct error *err)
{
    struct run run = {.traffic = traffic, .tally = tally, .shows_progress = isatty(STDERR_FILENO)};

    enum status status = connections_open(&run.connections, connections, err);
    if (status == OK)
        status = measure(schedule, &run, err);
    connections_close(&run.connections);
    return status;
}
