/* bench_report.h - what `moed bench` prints: tables, row by row as they are timed, or one JSON
 * document at the end.
 *
 * With several counts of threads it is a scaling report, which adds the machine's topology, each
 * row's speed-up over the first count, and each NUMA node's bandwidth.
 */
#pragma once

#include "config/options.h"
#include "experts/timing/timing.h"

struct bench_report {
    const struct options *options;
    json_t *document;
    json_t *teams;   /* in a scaling report, an object for each count of threads; otherwise NULL */
    json_t *results; /* the current count's rows */
    unsigned threads;
    double first_seconds[MAX_NUMBERS]; /* of each batch size, with the first count of threads */
};

/* Starts a report on a loaded model. Whatever the result, release it with bench_report_destroy. */
MUST_CHECK enum status bench_report_begin(struct bench_report *report,
                                          const struct options *options, const struct model *model,
                                          struct error *err);

/* Starts the rows of the probe's team. A scaling report measures each node's bandwidth here. */
void bench_report_team(struct bench_report *report, const struct bandwidth_probe *probe);

/* Adds the row for the nth batch size of --tokens. */
void bench_report_row(struct bench_report *report, size_t nth, const struct timing *timing);

/* Prints the JSON document, or a scaling report's table of nodes. */
void bench_report_end(const struct bench_report *report);

void bench_report_destroy(struct bench_report *report);
