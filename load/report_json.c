#include <math.h>

#include "base/json.h"
#include "base/text.h"
#include "load/report.h"

/* A new JSON number. JSON has no NaN or infinity, so both become null. */
static json_t *number(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

/* A new JSON object for target->layers[place]: each expert's tokens, the figures of tally_balance,
 * and the share that each capacity factor would drop. */
static json_t *describe_layer(const struct tally *tally, size_t place)
{
    const struct target_layer *layer = &tally->target->layers[place];
    struct balance b = tally_balance(tally, place);
    json_t *load = json_array(), *dropped = json_array();

    for (unsigned e = 0; e < layer->experts; e++)
        load = json_with(load, json_integer((json_int_t)tally->layers[place].expert_tokens[e]));
    for (size_t f = 0; f < CAPACITY_FACTORS; f++)
        dropped = json_with(dropped, json_pack("{sf so so}", "capacity_factor", capacity_factors[f],
                                               "over_run", number(b.dropped_in_run[f]),
                                               "in_requests", number(b.dropped_in_requests[f])));
    // clang-format off
    return json_pack("{si so so so si so so}",
                     "index", (int)layer->index,
                     "expert_tokens", load,
                     "imbalance", number(b.imbalance),
                     "entropy_bits", number(b.entropy_bits),
                     "idle_experts", (int)b.idle,
                     "skew", number(b.skew),
                     "dropped", dropped);
    // clang-format on
}

/* A new JSON object with the mean, p50, p90, p99 and max latency. The mean is over the requests in
 * timed, which leaves out any that will never be answered. */
static json_t *describe_latency(const struct tally *tally, const struct latency_histogram *timed,
                                double (*percentile)(const struct tally *, unsigned))
{
    // clang-format off
    return json_pack("{so so so so so}",
                     "mean", number(timed->count ? timed->sum_ms / (double)timed->count : NAN),
                     "p50", number(percentile(tally, 50)),
                     "p90", number(percentile(tally, 90)),
                     "p99", number(percentile(tally, 99)),
                     "max", number(percentile(tally, 100)));
    // clang-format on
}

/* A new JSON object with a run's whole report: its settings, counts of requests, throughput,
 * latencies and layers. NULL if memory runs out. */
static json_t *describe_run(const struct tally *t)
{
    const struct load_options *options = t->target->options;
    double answered = t->answered ? (double)t->answered : NAN;
    json_t *layers = json_array();

    for (size_t i = 0; i < t->target->layer_count; i++)
        layers = json_with(layers, describe_layer(t, i));
    // clang-format off
    return json_pack("{ss ss si si so sf s{sI sI sI sI} sI so so so sb so sI sI so so so so}",
                     "model", t->target->name,
                     "format", wire_names[options->wire],
                     "tokens_per_request", (int)options->tokens,
                     "concurrency", (int)options->concurrency,
                     "rate", number(t->rate > 0 ? t->rate : NAN),
                     "seconds", t->seconds,
                     "requests",
                         "answered", (json_int_t)t->answered,
                         "refused", (json_int_t)t->refused,
                         "failed", (json_int_t)t->failed,
                         "unsent", (json_int_t)t->unsent,
                     "tokens", (json_int_t)t->answered * options->tokens,
                     "tokens_per_second", number(tally_tokens_per_second(t)),
                     "requests_per_second", number(tally_requests_per_second(t)),
                     "latency_ms", describe_latency(t, t->waits, tally_percentile),
                     "latency_is_lower_bound", tally_is_lower_bound(t),
                     "answered_latency_ms",
                         describe_latency(t, t->answers, tally_answered_percentile),
                     "timed_out", (json_int_t)t->timed_out,
                     "held_back", (json_int_t)t->held_back,
                     "mean_queue_ms", number(t->queue_ms / answered),
                     "mean_compute_ms", number(t->compute_ms / answered),
                     "client_cores", number(t->cpu_seconds / t->seconds),
                     "layers", layers);
    // clang-format on
}

/* Prints the report on stdout as one line, and frees it. Fails if it is NULL or cannot be
 * written. */
static enum status print(json_t *report, struct error *err)
{
    bool written = json_dumpf(report, stdout, JSON_REAL_PRECISION(6)) == 0 && putchar('\n') != EOF;

    json_decref(report);
    return written ? OK : fail(err, ERR_SYSTEM, "cannot write the report: %m");
}

enum status print_run_json(const struct tally *tally, struct error *err)
{
    return print(describe_run(tally), err);
}

enum status print_sweep_json(const struct rate_sweep *sweep, struct error *err)
{
    const struct load_options *options = sweep->steps[0].target->options;
    double rate = sweep->best ? sweep->best->rate : NAN;
    json_t *steps = json_array();
    struct error reason = sweep->reason;

    make_printable(reason.message);
    for (size_t i = 1; i < sweep->step_count; i++)
        steps = json_with(steps, describe_run(&sweep->steps[i]));
    // clang-format off
    return print(json_pack("{sf so so ss? so so}",
                           "p99_ms", options->p99_ms,
                           "best_rate", number(rate),
                           "best_tokens_per_second", number(rate * options->tokens),
                           "error", sweep->abandoned ? reason.message : NULL,
                           "saturation", describe_run(&sweep->steps[0]),
                           "steps", steps), err);
    // clang-format on
}
