#include <math.h>

#include "base/json.h"
#include "load/report.h"

static json_t *number(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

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

static json_t *describe_run(const struct tally *t)
{
    const struct load_options *options = t->target->options;
    double answered = t->answered ? (double)t->answered : NAN;
    json_t *layers = json_array();

    for (size_t i = 0; i < t->target->layer_count; i++)
        layers = json_with(layers, describe_layer(t, i));
    // clang-format off
    return json_pack("{ss ss si si so sf s{sI sI sI sI} sI so so s{so so so so so} so so so so}",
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
                     "latency_ms",
                         "mean", number(t->latency_ms / answered),
                         "p50", number(tally_percentile(t, 50)),
                         "p90", number(tally_percentile(t, 90)),
                         "p99", number(tally_percentile(t, 99)),
                         "max", number(tally_percentile(t, 100)),
                     "mean_queue_ms", number(t->queue_ms / answered),
                     "mean_compute_ms", number(t->compute_ms / answered),
                     "client_cores", number(t->cpu_seconds / t->seconds),
                     "layers", layers);
    // clang-format on
}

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

enum status print_sweep_json(const struct sweep *sweep, struct error *err)
{
    const struct load_options *options = sweep->steps[0].target->options;
    double rate = sweep->best ? sweep->best->rate : NAN;
    json_t *steps = json_array();

    for (size_t i = 1; i < sweep->step_count; i++)
        steps = json_with(steps, describe_run(&sweep->steps[i]));
    // clang-format off
    return print(json_pack("{sf so so so so}",
                           "p99_ms", options->p99_ms,
                           "best_rate", number(rate),
                           "best_tokens_per_second", number(rate * options->tokens),
                           "saturation", describe_run(&sweep->steps[0]),
                           "steps", steps), err);
    // clang-format on
}
