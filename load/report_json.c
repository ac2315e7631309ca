#include <math.h>

#include "base/json.h"
#include "base/text.h"
#include "load/report.h"

/* A new JSON number. JSON has no NaN or infinity, so both become null. */
static json_t *number(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

/* A new JSON object for target->layers[place]: each expert's tokens, the figures of balance_of,
 * and the share that each capacity factor would drop. */
static json_t *describe_layer(const struct tally *tally, size_t place)
{
    const struct target_layer *layer = &tally->target->layers[place];
    struct balance b = balance_of(&tally->layers[place]);
    json_t *load = json_array(), *dropped = json_array();

    for (unsigned e = 0; e < layer->experts; e++)
        load = json_with(load, json_integer((json_int_t)tally->layers[place].expert_tokens[e]));
    for (size_t f = 0; f < CAPACITY_FACTORS; f++)
        dropped = json_with(dropped, json_pack("{sf so so}", "capacity_factor", capacity_factors[f],
                                               "over_run", number(b.dropped_in_run[f]),
                                               "in_requests", number(b.dropped_in_requests[f])));
    // clang-format off
    return json_pack("{si so so so so si so so}",
                     "index", (int)layer->index,
                     "expert_tokens", load,
                     "hottest", b.assignments ? json_integer(b.hottest) : json_null(),
                     "imbalance", number(b.imbalance),
                     "entropy_bits", number(b.entropy_bits),
                     "idle_experts", (int)b.idle,
                     "skew", number(b.skew),
                     "dropped", dropped);
    // clang-format on
}

/* A new JSON object with the mean, p50, p90, p99 and max latency. The mean leaves out any request
 * that will never be answered. */
static json_t *describe_latency(const struct latency_histogram *times)
{
    // clang-format off
    return json_pack("{so so so so so}",
                     "mean", number(histogram_mean(times)),
                     "p50", number(histogram_percentile(times, 50)),
                     "p90", number(histogram_percentile(times, 90)),
                     "p99", number(histogram_percentile(times, 99)),
                     "max", number(histogram_percentile(times, 100)));
    // clang-format on
}

/* A new JSON object with the figures that count layer calls: requests by outcome, throughput and
 * latencies. */
static json_t *describe_calls(const struct tally *t)
{
    double answered = t->answered ? (double)t->answered : NAN;

    // clang-format off
    return json_pack("{sf s{sI sI sI sI} sI so so so sb so sI sI so so}",
                     "seconds", t->seconds,
                     "requests",
                         "answered", (json_int_t)t->answered,
                         "refused", (json_int_t)t->refused,
                         "failed", (json_int_t)t->failed,
                         "unsent", (json_int_t)t->unsent,
                     "tokens", (json_int_t)t->tokens,
                     "tokens_per_second", number(tally_tokens_per_second(t)),
                     "requests_per_second", number(tally_requests_per_second(t)),
                     "latency_ms", describe_latency(t->waits),
                     "latency_is_lower_bound", tally_is_lower_bound(t),
                     "answered_latency_ms", describe_latency(t->answers),
                     "timed_out", (json_int_t)t->timed_out,
                     "held_back", (json_int_t)t->held_back,
                     "mean_queue_ms", number(t->queue_ms / answered),
                     "mean_compute_ms", number(t->compute_ms / answered));
    // clang-format on
}

/* Adds the members of more to object, and returns object, taking ownership of both. If either is
 * NULL or memory runs out, it frees both and returns NULL. */
static json_t *merged(json_t *object, json_t *more)
{
    if (json_object_update_new(object, more) == 0)
        return object;
    json_decref(object);
    return NULL;
}

/* A new JSON object with the settings and the figures of a run of arrivals. */
static json_t *describe_arrivals(const struct tally *t)
{
    const struct load_options *options = t->target->options;
    double layers = (double)t->target->layer_count;

    // clang-format off
    return merged(json_pack("{si si so so}",
                            "tokens_per_request", (int)options->tokens,
                            "concurrency", (int)options->concurrency,
                            "rate", number(t->rate > 0 ? t->rate : NAN),
                            "tokens_per_second_through_all_layers",
                                number(tally_tokens_per_second(t) / layers)),
                  describe_calls(t));
    // clang-format on
}

/* A new JSON object with the settings and the figures of a run of streams. */
static json_t *describe_streams(const struct tally *t)
{
    const struct load_options *options = t->target->options;
    const struct generation *g = &t->generation;
    double generated = tally_generated_per_second(t);

    // clang-format off
    return json_pack("{si sb sf sf si si si si sf so so so so so so so so so so}",
                     "streams", (int)t->streams,
                     "in_step", options->in_step,
                     "think_ms", options->think_ms,
                     "turn_ms", options->turn_ms,
                     "prompt_tokens", (int)options->prompt_tokens,
                     "reply_tokens", (int)options->reply_tokens,
                     "prefills", (int)options->prefills,
                     "prefill_tokens", (int)options->prefill_tokens,
                     "seconds", t->sending_seconds,
                     "generated_tokens_per_second", number(generated),
                     "user_tokens_per_second", number(generated / t->streams),
                     "slowest_user_tokens_per_second",
                         number(tally_generation_rate(t, g->fewest_tokens)),
                     "prompt_tokens_per_second", number(tally_generation_rate(t, g->prompt_tokens)),
                     "prefill_tokens_per_second",
                         number(tally_generation_rate(t, g->prefill_tokens)),
                     "between_tokens_ms", describe_latency(g->between_tokens),
                     "first_token_ms", describe_latency(g->first_token),
                     "prefill_ms", describe_latency(g->prefill),
                     "mean_pause_ms", number(tally_mean_pause_ms(t)),
                     "layer_calls", describe_calls(t));
    // clang-format on
}

/* A new JSON object with a run's whole report. NULL if memory runs out. */
static json_t *describe_run(const struct tally *t)
{
    const struct load_options *options = t->target->options;
    json_t *layers = json_array();

    for (size_t i = 0; i < t->target->layer_count; i++)
        layers = json_with(layers, describe_layer(t, i));
    // clang-format off
    json_t *report = json_pack("{ss ss ss}",
                               "model", t->target->name,
                               "call", call_names[options->call],
                               "format", wire_names[options->wire]);
    report = merged(report, has_streams(options) ? describe_streams(t) : describe_arrivals(t));
    return merged(report, json_pack("{so so so}",
                                    "requests_per_batch", number(t->requests_per_batch),
                                    "client_cores", number(t->cpu_seconds / t->seconds),
                                    "layers", layers));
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

static json_t *describe_share_change(struct share_change change)
{
    return json_pack("{si sf sf}", "expert", (int)change.expert, "earlier", change.earlier, "now",
                     change.now);
}

/* A new JSON object whose one member, "comparison", has the headlines of both runs, and the shift
 * in each layer's routing. */
static json_t *describe_comparison(const struct earlier_report *earlier, const struct tally *tally)
{
    json_t *comparison = json_object(), *layers = json_array();

    // clang-format off
    for (enum headline h = 0; h < HEADLINE_COUNT; h++)
        comparison = merged(comparison, json_pack("{s{so so}}", headline_names[h].key,
                                                  "earlier", number(earlier->headlines[h]),
                                                  "now", number(tally_headline(tally, h))));
    for (size_t i = 0; i < tally->target->layer_count; i++) {
        struct routing_shift shift;
        if (!routing_shift(earlier, tally, i, &shift))
            continue;
        layers = json_with(layers, json_pack("{si sf s{si si} so so}",
                                             "index", (int)tally->target->layers[i].index,
                                             "moved", shift.moved,
                                             "hottest",
                                                 "earlier", (int)shift.hottest_earlier,
                                                 "now", (int)shift.hottest_now,
                                             "gained_most", describe_share_change(shift.gained_most),
                                             "lost_most", describe_share_change(shift.lost_most)));
    }
    // clang-format on
    return json_pack("{so}", "comparison", merged(comparison, json_pack("{so}", "layers", layers)));
}

enum status print_run_json(const struct tally *tally, const struct earlier_report *earlier,
                           struct error *err)
{
    json_t *report = describe_run(tally);
    return print(earlier ? merged(report, describe_comparison(earlier, tally)) : report, err);
}

/* A new JSON object with a sweep's target and its answer. */
static json_t *describe_verdict(const struct load_sweep *sweep)
{
    const struct load_options *options = sweep->steps[0].target->options;
    const struct tally *best = sweep->best;
    double rate = best ? best->rate : NAN;

    // clang-format off
    if (options->streams)
        return json_pack("{sf so so so}",
                         "p99_ms", options->p99_ms,
                         "first_token_p99_ms", number(options->first_token_ms),
                         "best_streams",
                             sweep->abandoned ? json_null() : json_integer(best ? best->streams : 0),
                         "best_generated_tokens_per_second",
                             number(best ? tally_generated_per_second(best) : NAN));
    return json_pack("{sf so so so}",
                     "p99_ms", options->p99_ms,
                     "best_rate", number(rate),
                     "best_tokens_per_second", number(rate * options->tokens),
                     "saturation", describe_run(&sweep->steps[0]));
    // clang-format on
}

enum status print_sweep_json(const struct load_sweep *sweep, struct error *err)
{
    json_t *steps = json_array();
    struct error reason = sweep->reason;

    make_printable(reason.message);
    /* A sweep of rates lists its first step apart, as "saturation". */
    for (size_t i = sweep->steps[0].streams ? 0 : 1; i < sweep->step_count; i++)
        steps = json_with(steps, describe_run(&sweep->steps[i]));
    json_t *rest =
        json_pack("{ss? so}", "error", sweep->abandoned ? reason.message : NULL, "steps", steps);
    return print(merged(describe_verdict(sweep), rest), err);
}
