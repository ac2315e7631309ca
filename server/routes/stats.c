/* stats.c - /v1/stats. */
#include <stdio.h>

#include "base/clock.h"
#include "base/json.h"
#include "server/routes/routes.h"

/* Interpolated inside its bucket; null if nothing has been counted. */
static json_t *quantile(const struct histogram *histogram, const struct histogram_reading *reading,
                        double share)
{
    double rank = share * (double)reading->count, low = histogram->bounds[0];

    for (size_t i = 0; i < histogram->bound_count; i++) {
        double count = (double)reading->counts[i], high = histogram->bounds[i];
        if (count > 0 && rank <= count)
            return json_real(low + (high - low) * rank / count);
        rank -= count;
        low = high;
    }
    return reading->count ? json_real(low) : json_null();
}

static json_t *describe_histogram(const struct histogram *histogram)
{
    struct histogram_reading reading = histogram_read(histogram);
    json_t *bounds = json_array(), *counts = json_array();

    for (size_t i = 0; i < histogram->bound_count; i++)
        bounds = json_with(bounds, json_real(histogram->bounds[i]));
    for (size_t i = 0; i <= histogram->bound_count; i++)
        counts = json_with(counts, json_integer((json_int_t)reading.counts[i]));
    // clang-format off
    return json_pack("{sI sf so so so so so}",
        "count", (json_int_t)reading.count,
        "sum", reading.sum,
        "p50", quantile(histogram, &reading, 0.5),
        "p90", quantile(histogram, &reading, 0.9),
        "p99", quantile(histogram, &reading, 0.99),
        "bounds", bounds,
        "counts", counts);
    // clang-format on
}

static json_t *describe_responses(const struct stats *stats)
{
    json_t *responses = json_object();

    for (unsigned code = 0; code < STATUS_CODES; code++) {
        json_int_t count = (json_int_t)stats->responses[CALL_FORWARD][code];
        char key[8];
        if (count == 0)
            continue;
        snprintf(key, sizeof key, "%u", code);
        if (json_object_set_new(responses, key, json_integer(count)) != 0) {
            json_decref(responses);
            return NULL;
        }
    }
    return responses;
}

static json_t *describe_layers(const struct stats *stats, json_int_t *total_tokens)
{
    json_t *layers = json_array();

    for (size_t i = 0; i < stats->model->layer_count; i++) {
        const struct layer *layer = &stats->model->layers[i];
        json_int_t tokens = (json_int_t)stats->layers[i].tokens;
        json_t *load = json_array();
        for (size_t e = 0; e < layer->rule.experts; e++)
            load = json_with(load, json_integer((json_int_t)stats->layers[i].expert_tokens[e]));
        layers = json_with(layers, json_pack("{si sI so}", "index", (int)layer->index, "tokens",
                                             tokens, "expert_tokens", load));
        *total_tokens += tokens;
    }
    return layers;
}

enum status handle_stats(struct call *call, struct error *err)
{
    const struct service *service = call->service;
    const struct stats *stats = service->stats;
    double uptime = clock_now() - stats->started;
    json_int_t tokens = 0;
    json_t *layers = describe_layers(stats, &tokens);

    // clang-format off
    json_t *report = json_pack("{sf sI so s{sI sI sI} s{sI sI sI sI} so so so so so}",
        "uptime_seconds", uptime,
        "tokens", tokens,
        "responses", describe_responses(stats),
        "queue",
            "tokens", (json_int_t)batcher_queued(service->batcher),
            "max_tokens", (json_int_t)service->options->max_queue_tokens,
            "active_requests", (json_int_t)service->active_calls,
        "memory",
            "resident_bytes", (json_int_t)resident_bytes(),
            "weight_bytes", (json_int_t)service->model->bytes,
            "buffer_bytes", (json_int_t)budget_used(service->budget),
            "max_buffer_bytes", (json_int_t)service->limits.buffer_bytes,
        "latency_seconds", describe_histogram(&stats->latency_seconds),
        "queue_seconds", describe_histogram(&stats->queue_seconds),
        "batch_tokens", describe_histogram(&stats->batch_tokens),
        "batch_seconds", describe_histogram(&stats->batch_seconds),
        "layers", layers);
    // clang-format on
    return reply_json(&call->reply, service->budget, report, err);
}
