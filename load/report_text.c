#include <math.h>
#include <stdio.h>

#include "load/report.h"

enum { CHART_COLUMNS = 64, CHART_ROWS = 8, LATENCY_BAR = 24 };

struct figure {
    char text[32];
};

/* Writes a value with no exponent: 0.123, 1.23, 12.3, 123, 1234. NaN and infinity become "-". */
static struct figure figure(double value)
{
    struct figure f = {"-"};

    if (isfinite(value))
        snprintf(f.text, sizeof f.text, "%.*f", (value < 100) + (value < 10) + (value < 1), value);
    return f;
}

/* Writes a latency and its unit, after ">=" if it is a lower bound. Infinity, the latency of a
 * request that was refused or that failed, becomes "never". */
static struct figure latency_figure(double ms, bool is_lower_bound, const char *unit)
{
    struct figure f = {"never"};

    if (!isinf(ms))
        snprintf(f.text, sizeof f.text, "%s%.20s%s", is_lower_bound ? ">=" : "", figure(ms).text,
                 unit);
    return f;
}

/* Prints p50, p90, p99 and the maximum on one line, in milliseconds. */
static void print_percentiles(const struct tally *tally,
                              double (*percentile)(const struct tally *, unsigned),
                              bool is_lower_bound)
{
    printf("p50 %s, p90 %s, p99 %s, max %s\n",
           latency_figure(percentile(tally, 50), is_lower_bound, " ms").text,
           latency_figure(percentile(tally, 90), is_lower_bound, " ms").text,
           latency_figure(percentile(tally, 99), is_lower_bound, " ms").text,
           latency_figure(percentile(tally, 100), is_lower_bound, " ms").text);
}

/* Prints text so many times. */
static void repeat(const char *text, size_t times)
{
    while (times-- > 0)
        fputs(text, stdout);
}

/* Prints two lines on what is being tested: the model, its address and the layers; then the
 * requests' size, format, source, skew and concurrency. */
static void print_heading(const struct target *target)
{
    const struct load_options *options = target->options;

    printf("%s at %s, ", target->name,
           target->options->endpoint.unix_path ? target->options->endpoint.unix_path : target->url);
    if (target->layer_count == 1)
        printf("layer %u\n", target->layers[0].index);
    else
        printf("%zu layers in turn\n", target->layer_count);
    printf("%u token%s a request as %s, ", options->tokens, options->tokens == 1 ? "" : "s",
           wire_names[options->wire]);
    if (options->input)
        printf("from %s", options->input);
    else
        printf("random normal");
    if (options->skew >= 0)
        printf(", routed with skew %g", options->skew);
    printf("; up to %u at once\n\n", options->concurrency);
}

/* Prints a run's throughput, its latency percentiles, where the mean request's time went, the
 * counts of requests by outcome, and moed-load's own CPU use, with a warning above 90% of a
 * core. */
static void print_speed(const struct tally *t)
{
    double answered = t->answered ? (double)t->answered : NAN;
    double cores = t->cpu_seconds / t->seconds;

    printf("throughput  %s tokens/s, %s requests/s", figure(tally_tokens_per_second(t)).text,
           figure(tally_requests_per_second(t)).text);
    if (t->rate > 0)
        printf(" of %s offered", figure(t->rate).text);
    printf("\nlatency     ");
    print_percentiles(t, tally_percentile, tally_is_lower_bound(t));
    if (t->answered && t->refused + t->failed + t->unsent + t->held_back) {
        printf("if answered ");
        print_percentiles(t, tally_answered_percentile, false);
    }
    printf("mean time   %s ms queued, %s ms computing, %s ms elsewhere\n",
           figure(t->queue_ms / answered).text, figure(t->compute_ms / answered).text,
           figure((t->answers->sum_ms - t->queue_ms - t->compute_ms) / answered).text);
    printf("requests    %zu answered in %.1f s, %zu refused (503), %zu failed", t->answered,
           t->seconds, t->refused, t->failed);
    if (t->timed_out)
        printf(" (%zu timed out)", t->timed_out);
    if (t->held_back)
        printf(", about %zu held back by stalls", t->held_back);
    if (t->unsent)
        printf(", %zu never sent for want of a connection", t->unsent);
    printf("\nmoed-load   %.0f%% of a core%s\n", 100 * cores,
           cores > 0.9 ? ": it may be the limit, so run several" : "");
}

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
        struct balance b = tally_balance(tally, i);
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
    uint64_t most = load[tally_balance(tally, place).hottest];
    size_t width = min_size(8, max_size(1, CHART_COLUMNS / layer->experts));
    size_t rows = layer->experts > CHART_COLUMNS ? CHART_ROWS / 2 : CHART_ROWS;

    printf("\ntokens for each expert of layer %u%s\n", layer->index,
           tally->target->layer_count > 1 ? ", the least even" : "");
    for (size_t first = 0; first < layer->experts; first += CHART_COLUMNS)
        print_bars(load, most, first, min_size(CHART_COLUMNS, layer->experts - first), width, rows);
}

void print_run(const struct tally *tally)
{
    print_heading(tally->target);
    print_speed(tally);
    if (tally->answered)
        print_chart(tally, print_balances(tally));
}

void print_sweep_heading(const struct target *target)
{
    print_heading(target);
    printf("offered/s  requests/s   tokens/s    p50 ms    p99 ms  not answered  p99; ┊ is %g ms\n",
           target->options->p99_ms);
    fflush(stdout);
}

void print_sweep_step(const struct tally *t)
{
    double target_ms = t->target->options->p99_ms, p99 = tally_percentile(t, 99);
    size_t mark = LATENCY_BAR / 2,
           bar = (size_t)fmin(ceil(p99 / target_ms * (double)mark), LATENCY_BAR);

    printf("%9s %11s %10s %9s %9s %13zu", t->rate > 0 ? figure(t->rate).text : "flat out",
           figure(tally_requests_per_second(t)).text, figure(tally_tokens_per_second(t)).text,
           latency_figure(tally_percentile(t, 50), tally_is_lower_bound(t), "").text,
           latency_figure(p99, tally_is_lower_bound(t), "").text,
           t->refused + t->failed + t->unsent);
    if (t->rate > 0 && t->answered) {
        printf("  ");
        repeat("█", min_size(bar, mark));
        repeat(" ", mark - min_size(bar, mark));
        printf("┊");
        repeat("▒", bar - min_size(bar, mark));
    }
    putchar('\n');
    fflush(stdout);
}

void print_sweep_verdict(const struct rate_sweep *sweep)
{
    const struct tally *saturated = &sweep->steps[0], *best = sweep->best;
    const struct load_options *options = saturated->target->options;

    if (sweep->abandoned)
        return;
    if (best)
        printf("\nhighest rate with p99 within %g ms: %s requests/s, %s tokens/s\n",
               options->p99_ms, figure(best->rate).text, figure(best->rate * options->tokens).text);
    else
        printf("\nno rate tried kept p99 within %g ms\n", options->p99_ms);
    printf("saturation: %s requests/s, %s tokens/s\n",
           figure(tally_requests_per_second(saturated)).text,
           figure(tally_tokens_per_second(saturated)).text);
}
