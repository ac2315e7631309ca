#include "experts/schedule.h"

#include "base/compiler.h"

void schedule_add(struct schedule *schedule, size_t item, size_t panels, size_t panel_cost)
{
    for (size_t first = 0; first < panels;) {
        size_t fair = schedule->cost_left / (2 * schedule->threads * panel_cost);
        size_t most = min_size(max_size(fair, 1), TASK_PANELS);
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
