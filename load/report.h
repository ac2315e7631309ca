/* report.h - the results, as text for people or as JSON, on standard output. */
#pragma once

#include "load/sweep.h"

/* Prints a run's heading, throughput, latency and counts of requests. If any request was answered,
 * a table of each layer's balance follows, and a chart of the least even layer. */
void print_run(const struct tally *tally);

/* Prints what is being tested, and the column titles of a sweep's table. */
void print_sweep_heading(const struct target *target);

/* Prints a step's row: the offered rate, the throughput, p50, p99, and the requests not answered. A
 * step at a set rate also gets a bar of its p99 against the target. */
void print_sweep_step(const struct tally *tally);

/* Prints the highest rate that met the target, or that none did, and the saturation rate. Prints
 * nothing for an abandoned sweep. */
void print_sweep_verdict(const struct rate_sweep *sweep);

/* Prints a run's whole report as one line of JSON. Fails if that cannot be written. */
MUST_CHECK enum status print_run_json(const struct tally *tally, struct error *err);

/* Prints a sweep as one line of JSON: the target, the best rate, the reason if it was abandoned,
 * the flat-out run as "saturation", and the other runs as "steps". */
MUST_CHECK enum status print_sweep_json(const struct rate_sweep *sweep, struct error *err);
