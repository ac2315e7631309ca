/* run.h - keeps requests in flight for a while, on one thread, and tallies their replies. */
#pragma once

#include "load/tally.h"
#include "load/traffic.h"

/* Sends requests for --duration seconds. They fall due as Poisson arrivals, at rate a second, and
 * each is timed from when it was due, even if it then had to wait for a connection. A rate of 0 is
 * flat out: every connection is kept busy. At the end it waits for the requests in flight, so that
 * the tally matches the daemon's own counts.
 *
 * A request that fails is only counted in the tally. An error is returned for moed-load's own
 * failures, such as running out of memory. Call tally_release afterwards, whatever the result. */
MUST_CHECK enum status run_load(struct traffic *traffic, double rate, struct tally *tally,
                                struct error *err);

/* Makes this run, and any later one, stop sending. A signal handler may call it. */
void run_interrupt(int signal);
