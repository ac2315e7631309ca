/* run.h - one timed test: its clock, its connections, and the tallying of their replies.
 *
 * A schedule decides which request to send when. There are two: arrivals.c and streams.c.
 */
#pragma once

#include "load/connections.h"
#include "load/tally.h"

struct run {
    struct traffic *traffic;
    struct tally *tally;
    struct connections connections;
    double start, stop; /* of sending, by clock_now */

    /* The progress line on a terminal, and the totals when it was last shown. */
    bool shows_progress;
    double shown_at, shown_tokens, shown_latency_ms;
    size_t shown_answered;
};

/* Sends requests until run->stop, and returns when none is in flight any more, so that the tally
 * matches the daemon's own counts. */
typedef enum status run_schedule(struct run *run, struct error *err);

/* Runs a schedule for --duration seconds on so many connections, and completes the tally, which
 * must have been started. A request that fails is only counted in the tally. An error is returned
 * for moed-load's own failures, such as running out of memory. */
MUST_CHECK enum status run_test(run_schedule *schedule, size_t connections, struct traffic *traffic,
                                struct tally *tally, struct error *err);

/* As connections_wait, but until may be infinite. It also keeps the progress line up to date, and
 * cuts the run short after an interrupt. */
MUST_CHECK enum status run_wait(struct run *run, double until, bool *quiet, struct error *err);

/* Tallies a finished transfer as answered, refused (503) or failed, and sets *answered. A 4xx, a
 * malformed reply or a closed port also cuts the run short. It fails only if memory runs out. */
MUST_CHECK enum status run_record(struct run *run, struct connection *connection, bool *answered,
                                  struct error *err);

/* Makes this run, and any later one, stop sending. A signal handler may call it. */
void run_interrupt(int signal);
