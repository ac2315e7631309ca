/* report.h - the results, as text for people or as JSON, on standard output. */
#pragma once

#include "load/sweep.h"

void print_run(const struct tally *tally);

/* A sweep's text comes a step at a time. */
void print_sweep_heading(const struct target *target);
void print_sweep_step(const struct tally *tally);
void print_sweep_verdict(const struct sweep *sweep);

MUST_CHECK enum status print_run_json(const struct tally *tally, struct error *err);
MUST_CHECK enum status print_sweep_json(const struct sweep *sweep, struct error *err);
