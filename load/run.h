/* run.h - keeps requests in flight for a while, on one thread, and tallies their replies. */
#pragma once

#include "load/tally.h"
#include "load/traffic.h"

/* Offers rate requests a second as Poisson arrivals, each timed from when it was due, even if it
 * then had to wait for a connection. A rate of 0 keeps every connection busy instead. Requests in
 * flight at the end are waited for, so the tally matches the daemon's own counts.
 *
 * Requests that fail go in the tally; only moed-load's own failures come back. Call tally_release
 * afterwards, whatever the result. */
MUST_CHECK enum status run_load(struct traffic *traffic, double rate, struct tally *tally,
                                struct error *err);

/* Makes this run, and any later one, stop sending. A signal handler may call it. */
void run_interrupt(int signal);
