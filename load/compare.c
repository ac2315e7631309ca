#include "load/compare.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>

#include "base/file.h"

enum { MOST_REPORT_BYTES = 64 << 20 };

const struct headline_name headline_names[HEADLINE_COUNT] = {
    [HEADLINE_GENERATED] = {"generated tokens/s", "generated_tokens_per_second"},
    [HEADLINE_BETWEEN_TOKENS] = {"p99 ms between tokens", "between_tokens_p99_ms"},
    [HEADLINE_FIRST_TOKEN] = {"p99 ms to the first token", "first_token_p99_ms"},
    [HEADLINE_LAYER_TOKENS] = {"tokens/s through one layer", "layer_tokens_per_second"},
    [HEADLINE_CALL_LATENCY] = {"p99 ms of a layer call", "layer_call_p99_ms"},
    [HEADLINE_BATCH] = {"requests in a batch", "requests_per_batch"},
};

double tally_headline(const struct tally *tally, enum headline headline)
{
    const struct generation *generation = &tally->generation;

    switch (headline) {
    case HEADLINE_GENERATED:
        return tally->streams ? tally_generated_per_second(tally) : NAN;
    case HEADLINE_BETWEEN_TOKENS:
        return histogram_percentile(generation->between_tokens, 99);
    case HEADLINE_FIRST_TOKEN:
        return histogram_percentile(generation->first_token, 99);
    case HEADLINE_LAYER_TOKENS:
        return tally_tokens_per_second(tally);
    case HEADLINE_CALL_LATENCY:
        return histogram_percentile(tally->waits, 99);
    default:
        return tally->requests_per_batch;
    }
}

/* The number under a key of an object; NaN if there is none. */
static double number_at(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

static void read_headlines(const json_t *report, double headlines[HEADLINE_COUNT])
{
    const json_t *calls = json_object_get(report, "layer_calls");

    if (!calls) /* only a report of streams keeps these figures apart */
        calls = report;
    headlines[HEADLINE_GENERATED] =
        number_at(report, "streams") > 0 ? number_at(report, "generated_tokens_per_second") : NAN;
    headlines[HEADLINE_BETWEEN_TOKENS] =
        number_at(json_object_get(report, "between_tokens_ms"), "p99");
    headlines[HEADLINE_FIRST_TOKEN] = number_at(json_object_get(report, "first_token_ms"), "p99");
    headlines[HEADLINE_LAYER_TOKENS] = number_at(calls, "tokens_per_second");
    headlines[HEADLINE_CALL_LATENCY] = number_at(json_object_get(calls, "latency_ms"), "p99");
    headlines[HEADLINE_BATCH] = number_at(report, "requests_per_batch");
}

/* A report's list of counts for the layer with this index; NULL if it has none. */
static const json_t *counts_of(const json_t *layers, unsigned index)
{
    for (size_t i = 0; i < json_array_size(layers); i++)
        if (number_at(json_array_get(layers, i), "index") == index)
            return json_object_get(json_array_get(layers, i), "expert_tokens");
    return NULL;
}

/* Copies a layer's list of counts to newly allocated *counts, and adds them to *total. */
static enum status read_counts(const json_t *list, const struct target_layer *layer,
                               uint64_t **counts, double *total, struct error *err)
{
    if (json_array_size(list) != layer->experts)
        return fail(err, ERR_INVALID, "its layer %u has %zu experts, but the daemon's has %u",
                    layer->index, json_array_size(list), layer->experts);
    if (!(*counts = calloc(layer->experts, sizeof **counts)))
        return fail(err, ERR_MEMORY, "out of memory");
    for (unsigned e = 0; e < layer->experts; e++) {
        const json_t *count = json_array_get(list, e);
        if (!json_is_integer(count) || json_integer_value(count) < 0)
            return fail(err, ERR_INVALID, "it has no count of tokens for expert %u of layer %u", e,
                        layer->index);
        (*counts)[e] = (uint64_t)json_integer_value(count);
        *total += (double)(*counts)[e];
    }
    return OK;
}

static enum status read_report(const json_t *report, const struct target *target,
                               struct earlier_report *earlier, struct error *err)
{
    const json_t *layers = json_object_get(report, "layers");
    double total = 0;

    if (json_object_get(report, "steps"))
        return fail(err, ERR_INVALID, "it is the report of a sweep, and not of one run");
    if (!json_is_array(layers))
        return fail(err, ERR_INVALID, "it is not a report; save one with `moed-load --json`");
    if (!(earlier->expert_tokens = calloc(target->layer_count, sizeof *earlier->expert_tokens)))
        return fail(err, ERR_MEMORY, "out of memory");
    earlier->layer_count = target->layer_count;

    read_headlines(report, earlier->headlines);
    for (size_t i = 0; i < target->layer_count; i++) {
        const json_t *list = counts_of(layers, target->layers[i].index);
        if (list)
            TRY(read_counts(list, &target->layers[i], &earlier->expert_tokens[i], &total, err));
    }
    return total > 0 ? OK : fail(err, ERR_INVALID, "it has no tokens for any layer under test");
}

enum status earlier_read(const char *path, const struct target *target,
                         struct earlier_report *earlier, struct error *err)
{
    char *text;
    size_t size;

    *earlier = (struct earlier_report){0};
    TRY(file_read(path, MOST_REPORT_BYTES, &text, &size, err));
    json_auto_t *report = json_loadb(text, size, 0, NULL);
    free(text);
    enum status status = read_report(report, target, earlier, err);
    return status == OK ? OK : fail(err, status, "%s: %s", path, err->message);
}

void earlier_release(struct earlier_report *earlier)
{
    for (size_t i = 0; i < earlier->layer_count; i++)
        free(earlier->expert_tokens[i]);
    free(earlier->expert_tokens);
}

static double gain(struct share_change change)
{
    return change.now - change.earlier;
}

bool routing_shift(const struct earlier_report *earlier, const struct tally *tally, size_t layer,
                   struct routing_shift *shift)
{
    const uint64_t *before = earlier->expert_tokens[layer];
    const uint64_t *now = tally->layers[layer].expert_tokens;
    unsigned experts = tally->target->layers[layer].experts;
    double total_before = 0, total_now = 0;

    for (unsigned e = 0; before && e < experts; e++) {
        total_before += (double)before[e];
        total_now += (double)now[e];
    }
    if (!before || total_before == 0 || total_now == 0)
        return false;

    *shift = (struct routing_shift){.hottest_earlier = hottest_expert(before, experts),
                                    .hottest_now = hottest_expert(now, experts)};
    for (unsigned e = 0; e < experts; e++) {
        struct share_change change = {e, (double)before[e] / total_before,
                                      (double)now[e] / total_now};
        shift->moved += fmax(gain(change), 0);
        if (e == 0 || gain(change) > gain(shift->gained_most))
            shift->gained_most = change;
        if (e == 0 || gain(change) < gain(shift->lost_most))
            shift->lost_most = change;
    }
    return true;
}
