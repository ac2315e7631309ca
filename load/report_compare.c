/* report_compare.c - a run beside an earlier report, as text. */
#include <math.h>
#include <stdio.h>

#include "load/figure.h"
#include "load/report.h"

/* Prints each figure that both runs have, with its change. */
static void print_headlines(const struct earlier_report *earlier, const struct tally *tally)
{
    printf("%37s %10s %8s\n", "earlier", "now", "change");
    for (enum headline h = 0; h < HEADLINE_COUNT; h++) {
        double before = earlier->headlines[h], now = tally_headline(tally, h);
        if (before > 0 && isfinite(now))
            printf("%-26s %10s %10s %+7.0f%%\n", headline_names[h].label, figure(before).text,
                   figure(now).text, 100 * (now / before - 1));
    }
}

static void print_share_change(struct share_change change)
{
    printf("%9u %7.1f%% %5.1f%%", change.expert, 100 * change.earlier, 100 * change.now);
}

/* Prints a row for each layer that had tokens in both runs, and then their summary. */
static void print_shifts(const struct earlier_report *earlier, const struct tally *tally)
{
    size_t compared = 0, same_hottest = 0;
    double moved = 0;

    printf("\n%12s%14s%25s%25s\n", "load", "hottest", "share that grew most",
           "share that fell most");
    printf("layer  moved  earlier  now   expert  earlier    now   expert  earlier    now\n");
    for (size_t i = 0; i < tally->target->layer_count; i++) {
        struct routing_shift shift;
        if (!routing_shift(earlier, tally, i, &shift))
            continue;
        printf("%5u %5.1f%% %8u %4u", tally->target->layers[i].index, 100 * shift.moved,
               shift.hottest_earlier, shift.hottest_now);
        print_share_change(shift.gained_most);
        print_share_change(shift.lost_most);
        putchar('\n');
        compared++;
        same_hottest += shift.hottest_earlier == shift.hottest_now;
        moved += shift.moved;
    }
    if (compared > 1)
        printf(
            "\non average %.1f%% of the load moved; %zu of %zu layers kept their hottest expert\n",
            100 * moved / (double)compared, same_hottest, compared);
}

void print_comparison(const struct earlier_report *earlier, const struct tally *tally)
{
    printf("\ncompared with %s\n", tally->target->options->compare);
    print_headlines(earlier, tally);
    print_shifts(earlier, tally);
}
