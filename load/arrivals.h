/* arrivals.h - independent requests, which go to the layers in turn. */
#pragma once

#include "load/run.h"

/* Sends requests of --tokens for --duration seconds. They fall due as Poisson arrivals, at rate a
 * second, and each is timed from when it was due, even if it then had to wait for a connection. A
 * rate of 0 is flat out: every connection is kept busy.
 *
 * It fails as run_test does. Call tally_release afterwards, whatever the result. */
MUST_CHECK enum status run_arrivals(struct traffic *traffic, double rate, struct tally *tally,
                                    struct error *err);
