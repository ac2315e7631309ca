/* bundles.h - groups a job's pairs into bundles, and runs phases over those. */
#pragma once

#include "experts/run/workspace.h"

/* Sorts the first so many of the workspace's pairs into its plan, for matrices of this shape. Every
 * pair's expert is below `experts`. */
void plan_bundles(struct workspace *ws, size_t pairs, unsigned experts, const struct matrix *shape);

/* Empties the workspace's schedule, for matrices like `divided` that the plan's bundles multiply.
 */
void start_bundle_schedule(struct workspace *ws, const struct matrix *divided);

/* Runs the workspace's schedule as a phase, whose `run` gets its tasks from schedule_tasks. */
void run_schedule(const struct workspace *ws, struct phase phase);
