/* schedule.h - lays a phase's work along the line that threads claim (see lots.h), and turns a
 * claim into tasks.
 *
 * The work is the panels of some items, such as bundles. Each item's panels are cut into the same
 * bands, and the line goes through one band of every item before the next band:
 *
 *     0        band 0: the first rows           |         band 1: the last rows          1
 *     | item 0    | item 1 | item 2             | item 0    | item 1 | item 2            |
 *
 * Neighbouring threads own neighbouring parts of the line, so a band's rows are always read from
 * the same part of the machine. An item's length is its cost. No list of tasks is ever made, so
 * planning takes no longer with more threads. Only speed depends on the cuts, never a result.
 */
#pragma once

#include "experts/formats/matrix.h"
#include "experts/threads/lots.h"

/* The most panels in a task, which bounds each thread's scratch. */
enum { TASK_PANELS = 24 };

/* A cost is an estimate of time. Its unit is one step of one token, which takes about 2 ns. */
enum {
    READ_COST = 12,      /* of reading a step from memory */
    WORTH_A_CLAIM = 768, /* the least cost that repays a claim, and so a thread's part in a phase */
    WORTH_A_THREAD = 2048, /* the least cost for each thread of a job */
};

/* The cost of one panel. Reading and multiplying overlap, so only the slower counts. */
static inline size_t panel_cost(size_t steps, size_t tokens)
{
    return steps * max_size(tokens, READ_COST);
}

/* Some consecutive panels of one item. */
struct task {
    uint32_t item, first_panel, panels;
};

struct schedule_item {
    size_t start; /* the cost of all the items before it */
    size_t panels;
};

enum { MOST_BANDS = 64 };

struct schedule {
    struct schedule_item *items; /* the owner's memory, with room for one more than count */
    size_t count;

    /* The panel at which each band begins, in an item of cuts[bands] panels. A band may be empty.
     */
    size_t bands, cuts[MOST_BANDS + 1];
};

/* Empties a schedule. With a NULL matrix it has one band. Otherwise it has about `bands`, but at
 * least one for each of the matrix's NUMA shares, and no band crosses from one share to the next.
 */
void schedule_start(struct schedule *schedule, const struct matrix *divided, size_t bands);

/* Appends an item of at least one panel. Each of its panels has this cost, which is above 0. */
void schedule_add(struct schedule *schedule, size_t panels, size_t cost);

static inline size_t schedule_cost(const struct schedule *schedule)
{
    return schedule->items[schedule->count].start;
}

/* The most claims into which it pays to cut work of this cost, for so many threads. Finer claims
 * than 64 for each thread would even out their finishing times by less than they cost. */
static inline size_t claims_for(size_t cost, size_t threads)
{
    return max_size(min_size(cost / WORTH_A_CLAIM, 64 * threads), 1);
}

/* A point of the line, as the panel that begins there. */
struct mark {
    size_t band, item, panel;
};

/* The tasks of one claim. */
struct tasks {
    const struct schedule *schedule;
    struct mark at, end;
};

struct tasks schedule_tasks(const struct schedule *schedule, struct claim claim);

/* Takes the claim's next task, or returns false if there is none. The claims of a whole line give
 * every panel of every item exactly once. */
bool next_task(struct tasks *tasks, struct task *task);

/* The first panel of the work that follows the last task, in this claim or the next. It has no
 * panels at the end of a band. */
struct task following_task(const struct tasks *tasks);
