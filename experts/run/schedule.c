#include "experts/run/schedule.h"

#include "base/compiler.h"

/* Reading a panel from memory takes about as long as multiplying it by this many tokens. */
enum { READ_COST = 12 };

/* The least cost of a task, unless a thread would then have nothing to do. Each task takes about a
 * microsecond to start reading its weights, and a turn at the counter that all threads share. */
enum { WORTH_A_TASK = 128 * READ_COST };

size_t schedule_panel_cost(size_t steps, size_t tokens)
{
    return steps * max_size(tokens, READ_COST);
}

void schedule_start(struct schedule *schedule, size_t threads, size_t cost)
{
    *schedule = (struct schedule){.tasks = schedule->tasks,
                                  .threads = threads,
                                  .cost_left = cost,
                                  .least_cost = min_size(WORTH_A_TASK, cost / threads)};
}

void schedule_add(struct schedule *schedule, size_t item, size_t panels, size_t panel_cost)
{
    for (size_t first = 0; first < panels;) {
        size_t cost = max_size(schedule->cost_left / (2 * schedule->threads), schedule->least_cost);
        size_t most = min_size(max_size(cost / panel_cost, 1), TASK_PANELS);
        size_t taken = even_share(panels - first, most);

        schedule->tasks[schedule->count++] =
            (struct task){(uint32_t)item, (uint32_t)first, (uint32_t)taken};
        schedule->cost_left -= taken * panel_cost;
        first += taken;
    }
}

void schedule_evenly(struct schedule *schedule, size_t threads, size_t panels)
{
    schedule->count = min_size(round_up(divide_up(panels, TASK_PANELS), threads), panels);
    for (size_t i = 0; i < schedule->count; i++) {
        size_t first = panels * i / schedule->count, end = panels * (i + 1) / schedule->count;
        schedule->tasks[i] = (struct task){0, (uint32_t)first, (uint32_t)(end - first)};
    }
}
