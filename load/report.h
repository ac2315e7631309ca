/* report.h - the results, as text for people or as JSON, on standard output. */
#pragma once

#include "load/sweep.h"

void print_run(const struct tally *tally);

/* A sweep's text is printed as it goes: the heading, a row after each step, then the verdict. An
 * abandoned sweep has no verdict. */
void print_sweep_heading(const struct target *target);
void print_sweep_step(const struct tally *tally);
void print_sweep_verdict(const struct rate_sweep *sweep);

MUST_CHECK enum status print_run_json(const struct tally *tally, struct error *err);
MUST_CHECK enum status print_sweep_json(const struct rate_sweep *sweep, struct error *err);
