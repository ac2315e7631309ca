/* report_text.c - the speed of a run, and the steps of a sweep, as text. */
#include <math.h>
#include <stdio.h>

#include "load/figure.h"
#include "load/report.h"

enum { LATENCY_BAR = 24 };

static const char *plural(size_t count)
{
    return count == 1 ? "" : "s";
}

/* Prints a line on the streams and the prefills. */
static void print_clients(const struct load_options *options)
{
    if (options->streams)
        printf("%s%u stream%s%s", options->sweep ? "up to " : "", options->streams,
               plural(options->streams), options->in_step ? " in step" : "");
    if (options->prompt_tokens)
        printf(" with prompts of %u tokens and replies of %u", options->prompt_tokens,
               options->reply_tokens);
    if (options->prefills)
        printf("%s%u client%s sending prefills of %u tokens", options->streams ? ", and " : "",
               options->prefills, plural(options->prefills), options->prefill_tokens);
    printf("; %g ms between layers", options->think_ms);
    if (options->turn_ms > 0)
        printf(", after turns of %g ms", options->turn_ms);
    putchar('\n');
}

void print_heading(const struct traffic *traffic)
{
    const struct target *target = traffic->target;
    const struct load_options *options = target->options;

    printf("%s at %s, ", target->name,
           options->endpoint.unix_path ? options->endpoint.unix_path : target->url);
    if (target->layer_count == 1)
        printf("layer %u", target->layers[0].index);
    else
        printf("%zu layers in turn", target->layer_count);
    if (target->layer_count < target->model_layers)
        printf(", of the model's %zu", target->model_layers);
    putchar('\n');

    if (has_streams(options))
        print_clients(options);
    else
        printf("%u token%s a request, up to %u at once\n", options->tokens, plural(options->tokens),
               options->concurrency);

    printf("/%s as %s, ", call_names[options->call], wire_names[options->wire]);
    if (options->input)
        printf("%zu token%s from %s", traffic->states.token_count,
               plural(traffic->states.token_count), options->input);
    else
        printf("random normal tokens");
    if (options->input && target->layer_count > 1)
        printf(traffic->states.same_in_layers ? ", the same states in every layer"
                                              : ", each layer's own states");
    if (options->skew >= 0)
        printf(", routed with skew %g", options->skew);
    printf("\n\n");
    fflush(stdout);
}

/* Prints a labelled line with p50, p90, p99 and the maximum, unless nothing was timed. */
static void print_percentiles(const char *label, const struct latency_histogram *times,
                              bool is_lower_bound)
{
    if (times->count + times->endless == 0)
        return;
    printf("%-16sp50 %s, p90 %s, p99 %s, max %s\n", label,
           latency_figure(histogram_percentile(times, 50), is_lower_bound, " ms").text,
           latency_figure(histogram_percentile(times, 90), is_lower_bound, " ms").text,
           latency_figure(histogram_percentile(times, 99), is_lower_bound, " ms").text,
           latency_figure(histogram_percentile(times, 100), is_lower_bound, " ms").text);
}

/* Prints what the streams and the prefills got: their tokens a second, and how long they waited. */
static void print_generation(const struct tally *t)
{
    const struct load_options *options = t->target->options;
    const struct generation *g = &t->generation;
    double generated = tally_generated_per_second(t);

    if (t->streams)
        printf("generated       %s tokens/s in all, %s for each user, %s for the slowest\n",
               figure(generated).text, figure(generated / t->streams).text,
               figure(tally_generation_rate(t, g->fewest_tokens)).text);
    print_percentiles("between tokens", g->between_tokens, false);
    print_percentiles("first token", g->first_token, false);
    if (options->prompt_tokens)
        printf("prompts         %s tokens/s\n",
               figure(tally_generation_rate(t, g->prompt_tokens)).text);
    if (options->prefills)
        printf("prefills        %s tokens/s\n",
               figure(tally_generation_rate(t, g->prefill_tokens)).text);
    print_percentiles("whole prefill", g->prefill, false);
}

/* Prints the figures that count layer calls: their rate, their latency, where the mean call's time
 * went, and how many had each outcome. */
static void print_calls(const struct tally *t)
{
    double answered = t->answered ? (double)t->answered : NAN;
    double tokens = tally_tokens_per_second(t);
    size_t layers = t->target->layer_count;

    printf("layer calls     %s requests/s", figure(tally_requests_per_second(t)).text);
    if (t->rate > 0)
        printf(" of %s offered", figure(t->rate).text);
    printf(", %s tokens/s through one layer", figure(tokens).text);
    if (layers > 1 && !has_streams(t->target->options))
        printf(", %s through all %zu", figure(tokens / (double)layers).text, layers);
    putchar('\n');

    print_percentiles("call latency", t->waits, tally_is_lower_bound(t));
    if (t->refused + t->failed + t->unsent + t->held_back)
        print_percentiles("if answered", t->answers, false);
    printf("mean call       %s ms queued, %s ms computing, %s ms elsewhere\n",
           figure(t->queue_ms / answered).text, figure(t->compute_ms / answered).text,
           figure((t->answers->sum_ms - t->queue_ms - t->compute_ms) / answered).text);
    printf("requests        %zu answered in %.1f s, %zu refused (503), %zu failed", t->answered,
           t->seconds, t->refused, t->failed);
    if (t->timed_out)
        printf(" (%zu timed out)", t->timed_out);
    if (t->held_back)
        printf(", about %zu held back by stalls", t->held_back);
    if (t->unsent)
        printf(", %zu never sent for want of a connection", t->unsent);
    putchar('\n');
}

/* Prints moed-load's own CPU use, with a warning above 90% of a core, and how long its pauses
 * really were. */
static void print_own_cost(const struct tally *t)
{
    double cores = t->cpu_seconds / t->seconds;

    printf("moed-load       %.0f%% of a core%s", 100 * cores,
           cores > 0.9 ? ": it may be the limit, so run several" : "");
    if (t->target->options->think_ms + t->target->options->turn_ms > 0)
        printf("; its mean pause was %s ms", figure(tally_mean_pause_ms(t)).text);
    putchar('\n');
}

void print_run(const struct tally *tally)
{
    if (has_streams(tally->target->options)) {
        print_generation(tally);
        putchar('\n');
    }
    print_calls(tally);
    if (isfinite(tally->requests_per_batch))
        printf("mean batch      %s requests\n", figure(tally->requests_per_batch).text);
    print_own_cost(tally);
    if (tally->answered)
        print_experts(tally);
}

void print_sweep_titles(const struct load_options *options)
{
    if (options->streams)
        printf("%29s%20s%17s\n"
               "  users     in all  each user    p50 ms    p99 ms           p99 ms  requests/batch",
               "generated tokens/s", "between tokens", "first token");
    else
        printf("%52s\noffered/s  requests/s   tokens/s    p50 ms    p99 ms  not answered",
               "calls to single layers");
    printf("  p99; ┊ is %g ms\n", options->p99_ms);
    fflush(stdout);
}

/* Draws a latency as a bar, with a mark at the target. */
static void print_latency_bar(double ms, double target_ms)
{
    size_t mark = LATENCY_BAR / 2;
    size_t bar = (size_t)fmin(ceil(ms / target_ms * (double)mark), LATENCY_BAR);

    printf("  ");
    repeat("█", min_size(bar, mark));
    repeat(" ", mark - min_size(bar, mark));
    printf("┊");
    repeat("▒", bar - min_size(bar, mark));
}

void print_sweep_step(const struct tally *t)
{
    const struct latency_histogram *times = t->streams ? t->generation.between_tokens : t->waits;
    bool is_lower_bound = !t->streams && tally_is_lower_bound(t);
    double p99 = histogram_percentile(times, 99);
    double generated = tally_generated_per_second(t);

    if (t->streams)
        printf("%7u %10s %10s", t->streams, figure(generated).text,
               figure(generated / t->streams).text);
    else
        printf("%9s %11s %10s", t->rate > 0 ? figure(t->rate).text : "flat out",
               figure(tally_requests_per_second(t)).text, figure(tally_tokens_per_second(t)).text);
    printf(" %9s %9s", latency_figure(histogram_percentile(times, 50), is_lower_bound, "").text,
           latency_figure(p99, is_lower_bound, "").text);
    if (t->streams)
        printf(" %16s %15s",
               latency_figure(histogram_percentile(t->generation.first_token, 99), false, "").text,
               figure(t->requests_per_batch).text);
    else
        printf(" %13zu", t->refused + t->failed + t->unsent);
    if ((t->streams || t->rate > 0) && t->answered && !isnan(p99))
        print_latency_bar(p99, t->target->options->p99_ms);
    putchar('\n');
    fflush(stdout);
}

/* Prints how many users met the targets, and what they got. */
static void print_most_users(const struct load_options *options, const struct tally *best)
{
    printf("\nusers with p99 within %g ms between tokens", options->p99_ms);
    if (isfinite(options->first_token_ms))
        printf(" and %g ms to the first", options->first_token_ms);
    if (!best) {
        printf(": none\n");
        return;
    }
    double generated = tally_generated_per_second(best);
    printf(": %s%u\nthey generate %s tokens/s in all, and %s each\n",
           best->streams == options->streams ? "at least " : "", best->streams,
           figure(generated).text, figure(generated / best->streams).text);
}

/* Prints the highest rate that met the target, and the saturation rate. */
static void print_highest_rate(const struct tally *saturated, const struct tally *best)
{
    const struct load_options *options = saturated->target->options;

    if (best)
        printf(
            "\nhighest rate with p99 within %g ms: %s requests/s, %s tokens/s through one layer\n",
            options->p99_ms, figure(best->rate).text, figure(best->rate * options->tokens).text);
    else
        printf("\nno rate tried kept p99 within %g ms\n", options->p99_ms);
    printf("saturation: %s requests/s, %s tokens/s through one layer\n",
           figure(tally_requests_per_second(saturated)).text,
           figure(tally_tokens_per_second(saturated)).text);
}

void print_sweep_verdict(const struct load_sweep *sweep)
{
    const struct load_options *options = sweep->steps[0].target->options;

    if (sweep->abandoned)
        return;
    if (options->streams)
        print_most_users(options, sweep->best);
    else
        print_highest_rate(&sweep->steps[0], sweep->best);
}
