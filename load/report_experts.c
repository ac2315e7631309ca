/* report_experts.c - the table and the chart of how the tokens fell on the experts. */
#include <math.h>
#include <stdio.h>

#include "load/figure.h"
#include "load/report.h"

enum { CHART_COLUMNS = 64, CHART_ROWS = 8 };

/* Prints each capacity factor's share as a percentage, on the current line. */
static void print_shares(const double shares[CAPACITY_FACTORS])
{
    printf("  ");
    for (size_t f = 0; f < CAPACITY_FACTORS; f++)
        printf(" %5.1f", 100 * shares[f]);
}

/* Prints a table of how evenly the experts were loaded, with a row for each layer that got tokens.
 * Returns the index in target->layers of the layer with the highest max/mean. */
static size_t print_balances(const struct tally *tally)
{
    const struct target *target = tally->target;
    size_t worst = 0;
    double worst_imbalance = 0;

    printf("\n%85s\n", "% of tokens over each capacity factor");
    printf("%65s%20s\n", "in the whole run", "in each request");
    printf("layer  hottest  max/mean  entropy  idle  skew");
    printf("       1  1.25     2       1  1.25     2\n");
    for (size_t i = 0; i < target->layer_count; i++) {
        const struct target_layer *layer = &target->layers[i];
        struct balance b = balance_of(&tally->layers[i]);
        if (!b.assignments)
            continue;
        printf("%5u %8u %9.2f %7.1f%% %5u %5.2f", layer->index, b.hottest, b.imbalance,
               layer->experts > 1 ? 100 * b.entropy_bits / log2(layer->experts) : 100, b.idle,
               b.skew);
        print_shares(b.dropped_in_run);
        print_shares(b.dropped_in_requests);
        putchar('\n');
        if (b.imbalance > worst_imbalance) {
            worst_imbalance = b.imbalance;
            worst = i;
        }
    }
    return worst;
}

/* Draws an upright bar, width columns wide, for each of count experts from number first on, with
 * the experts' numbers below. A load equal to `most` gets the full height of rows lines. */
static void print_bars(const uint64_t *load, uint64_t most, size_t first, size_t count,
                       size_t width, size_t rows)
{
    static const char *const eighths[] = {" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};

    for (size_t row = rows; row-- > 0;) {
        if (row == rows - 1)
            printf("%10llu ┤", (unsigned long long)most);
        else
            printf("%10s │", "");
        for (size_t e = first; e < first + count; e++) {
            /* In eighths of a line, rounded up so that only an idle expert has no bar. */
            size_t height = divide_up(load[e] * rows * 8, most);
            repeat(eighths[min_size(8, max_size(height, row * 8) - row * 8)], width - (width > 2));
            repeat(" ", width > 2);
        }
        putchar('\n');
    }
    printf("%10s  ", "expert");
    for (size_t step = width > 2 ? 1 : 8, e = first; e < first + count; e += step)
        printf("%-*zu", e + step < first + count ? (int)(step * width) : 0, e);
    putchar('\n');
}

/* Prints a titled bar chart of the tokens that each expert of target->layers[place] got, in bands
 * of at most CHART_COLUMNS experts. The layer must have had tokens. */
static void print_chart(const struct tally *tally, size_t place)
{
    const struct target_layer *layer = &tally->target->layers[place];
    const uint64_t *load = tally->layers[place].expert_tokens;
    uint64_t most = load[balance_of(&tally->layers[place]).hottest];
    size_t width = min_size(8, max_size(1, CHART_COLUMNS / layer->experts));
    size_t rows = layer->experts > CHART_COLUMNS ? CHART_ROWS / 2 : CHART_ROWS;

    printf("\ntokens for each expert of layer %u%s\n", layer->index,
           tally->target->layer_count > 1 ? ", the least even" : "");
    for (size_t first = 0; first < layer->experts; first += CHART_COLUMNS)
        print_bars(load, most, first, min_size(CHART_COLUMNS, layer->experts - first), width, rows);
}

void print_experts(const struct tally *tally)
{
    print_chart(tally, print_balances(tally));
}
