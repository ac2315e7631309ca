#include "experts/run/schedule.h"

void schedule_start(struct schedule *schedule, const struct matrix *divided, size_t bands)
{
    const size_t shares = divided ? min_size(matrix_shares(divided), MOST_BANDS) : 1;
    const size_t panels = divided ? matrix_panels(divided) : 1;
    const size_t each = max_size(min_size(min_size(bands, panels), MOST_BANDS) / shares, 1);

    schedule->count = schedule->bands = schedule->cuts[0] = schedule->items[0].start = 0;
    for (size_t share = 1; share <= shares; share++) {
        const size_t first = schedule->cuts[schedule->bands];
        const size_t end = share < shares ? matrix_share_start(divided, share) : panels;

        for (size_t i = 1; i <= each; i++)
            schedule->cuts[++schedule->bands] = first + (end - first) * i / each;
    }
}

void schedule_add(struct schedule *schedule, size_t panels, size_t cost)
{
    struct schedule_item *item = &schedule->items[schedule->count++];

    item->panels = panels;
    item[1].start = item->start + panels * cost;
}

/* The panel at which a band begins, in an item of so many panels. */
static size_t band_start(const struct schedule *schedule, size_t band, size_t panels)
{
    const size_t cut = schedule->cuts[band], length = schedule->cuts[schedule->bands];

    return panels == length ? cut : cut * panels / length;
}

/* The mark nearest to a point of the line. A later point never gives an earlier mark. */
static struct mark mark_at(const struct schedule *schedule, double point)
{
    if (point >= 1 || schedule->count == 0)
        return (struct mark){schedule->bands, 0, 0};

    /* A band's length on the line is its part of the panels. */
    const double row = point * (double)schedule->cuts[schedule->bands];
    size_t band = 0;
    while ((double)schedule->cuts[band + 1] <= row)
        band++;

    const double left = (double)schedule->cuts[band], right = (double)schedule->cuts[band + 1];
    const double cost = (row - left) / (right - left) * (double)schedule_cost(schedule);
    size_t item = 0;
    for (size_t end = schedule->count; end - item > 1;) {
        size_t middle = (item + end) / 2;
        if ((double)schedule->items[middle].start <= cost)
            item = middle;
        else
            end = middle;
    }

    const struct schedule_item *found = &schedule->items[item];
    const size_t first = band_start(schedule, band, found->panels);
    const double within = (cost - (double)found->start) / (double)(found[1].start - found->start);
    return (struct mark){
        band, item, first + item_at(within, band_start(schedule, band + 1, found->panels) - first)};
}

struct tasks schedule_tasks(const struct schedule *schedule, struct claim claim)
{
    return (struct tasks){schedule, mark_at(schedule, claim.from), mark_at(schedule, claim.to)};
}

/* The panel after the last of a mark's item and band. */
static size_t run_end(const struct schedule *schedule, struct mark mark)
{
    return band_start(schedule, mark.band + 1, schedule->items[mark.item].panels);
}

/* The mark at which the next item's run of panels begins, in this band or else the next. */
static struct mark next_run(const struct schedule *schedule, struct mark mark)
{
    const size_t item = (mark.item + 1) % schedule->count, band = mark.band + (item == 0);

    return (struct mark){band, item, band_start(schedule, band, schedule->items[item].panels)};
}

bool next_task(struct tasks *tasks, struct task *task)
{
    const struct schedule *schedule = tasks->schedule;

    for (struct mark *at = &tasks->at; at->band < schedule->bands; *at = next_run(schedule, *at)) {
        const bool last = at->band == tasks->end.band && at->item == tasks->end.item;
        const size_t left = (last ? tasks->end.panel : run_end(schedule, *at)) - at->panel;

        if (left > 0) {
            *task = (struct task){(uint32_t)at->item, (uint32_t)at->panel,
                                  (uint32_t)even_share(left, TASK_PANELS)};
            at->panel += task->panels;
            return true;
        }
        if (last)
            break;
    }
    return false;
}

struct task following_task(const struct tasks *tasks)
{
    const struct schedule *schedule = tasks->schedule;
    struct mark at = tasks->at;

    if (at.panel == run_end(schedule, at))
        at = next_run(schedule, at);
    return (struct task){(uint32_t)at.item, (uint32_t)at.panel,
                         at.band == tasks->at.band && at.panel < run_end(schedule, at)};
}
