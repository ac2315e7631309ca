/* schedule.h - cuts a phase into tasks, for threads that each take the next one when free.
 *
 * Tasks start large, which keeps memory streams long, and shrink towards the end, so that the
 * threads finish together. Only speed depends on the cuts, never a result.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The most panels in a task, which bounds each thread's scratch. */
enum { TASK_PANELS = 24 };

/* Some consecutive panels of one item, which is a bundle or a run of tokens. */
struct task {
    uint32_t item, first_panel, panels;
};

struct schedule {
    struct task *tasks; /* room for one task a panel */
    size_t count;
    size_t threads;
    size_t cost_left;  /* of all that has yet to be added */
    size_t least_cost; /* that a task should have */
};

/* An estimate of the time for one panel. Its unit is one step of one token. Fewer than 12 tokens
 * count as 12, since reading the panel then takes longer than multiplying it. */
size_t schedule_panel_cost(size_t steps, size_t tokens);

/* Empties a schedule, for items whose panels will cost this much in all. */
void schedule_start(struct schedule *schedule, size_t threads, size_t cost);

/* Replaces the schedule's tasks by equal shares of the panels. Their number is the smallest
 * multiple of the thread count that keeps each within TASK_PANELS, but at most one for each panel.
 * This is for work in which a narrow task costs far more than its share, as when every task visits
 * every expert. */
void schedule_evenly(struct schedule *schedule, size_t threads, size_t panels);

/* Appends the tasks for one item, each of whose panels costs panel_cost. A task takes about half of
 * one thread's share of the cost that is left, and from 1 to TASK_PANELS panels. */
void schedule_add(struct schedule *schedule, size_t item, size_t panels, size_t panel_cost);
