/* report.h - the results, as text for people or as JSON, on standard output. */
#pragma once

#include "load/compare.h"
#include "load/sweep.h"

/* Prints three lines on what is being tested: the daemon and its layers, the clients, and what
 * their requests hold. */
void print_heading(const struct traffic *traffic);

/* Prints a run's throughput, latency and counts of requests, and then the experts' load. */
void print_run(const struct tally *tally);

/* Prints a table of each layer's balance, and a chart of the least even layer. Some request must
 * have been answered. */
void print_experts(const struct tally *tally);

/* Prints a run's main figures beside an earlier report's, and how each layer's routing differs. */
void print_comparison(const struct earlier_report *earlier, const struct tally *tally);

/* A sweep's table: the titles of its columns, a row for each step, and the answer. An abandoned
 * sweep has no answer. */
void print_sweep_titles(const struct load_options *options);
void print_sweep_step(const struct tally *tally);
void print_sweep_verdict(const struct load_sweep *sweep);

/* Prints a run's whole report as one line of JSON, with a comparison unless earlier is NULL. Fails
 * if that cannot be written. */
MUST_CHECK enum status print_run_json(const struct tally *tally,
                                      const struct earlier_report *earlier, struct error *err);

/* Prints a sweep as one line of JSON: the target, the answer, the reason if it was abandoned, and
 * the report of each step. */
MUST_CHECK enum status print_sweep_json(const struct load_sweep *sweep, struct error *err);
