/* stats.c - /v1/stats. It holds thousands of numbers, so it is printed directly, without
 * jansson. */
#include <inttypes.h>

#include "base/clock.h"
#include "base/decimal.h"
#include "server/routes/routes.h"

/* Writes the text before, and then a number in the precision of f32. */
static void write_real(FILE *out, const char *before, double value)
{
    char text[DECIMAL_ROOM];

    fputs(before, out);
    fwrite(text, 1, (size_t)(decimal_print(text, (float)value) - text), out);
}

/* The value below which that share of the counted values lie, interpolated inside its bucket. */
static double quantile(const struct histogram *histogram, const struct histogram_reading *reading,
                       double share)
{
    double rank = share * (double)reading->count, low = histogram->bounds[0];

    for (size_t i = 0; i < histogram->bound_count; i++) {
        double count = (double)reading->counts[i], high = histogram->bounds[i];
        if (count > 0 && rank <= count)
            return low + (high - low) * rank / count;
        rank -= count;
        low = high;
    }
    return low;
}

/* Writes a histogram as the JSON member of that name, and a comma. It has the count, the sum, p50,
 * p90 and p99 (null if nothing was counted), the buckets' bounds, and each bucket's own count. */
static void write_histogram(FILE *out, const char *name, const struct histogram *histogram)
{
    static const int percentiles[] = {50, 90, 99};
    struct histogram_reading reading = histogram_read(histogram);

    fprintf(out, "\"%s\":{\"count\":%" PRIu64 ",\"sum\":%.6f", name, reading.count, reading.sum);
    for (size_t i = 0; i < COUNT_OF(percentiles); i++) {
        fprintf(out, ",\"p%d\":%s", percentiles[i], reading.count ? "" : "null");
        if (reading.count)
            write_real(out, "", quantile(histogram, &reading, percentiles[i] / 100.0));
    }
    for (size_t i = 0; i < histogram->bound_count; i++)
        write_real(out, i ? "," : ",\"bounds\":[", histogram->bounds[i]);
    for (size_t i = 0; i <= histogram->bound_count; i++)
        fprintf(out, "%s%" PRIu64, i ? "," : "],\"counts\":[", reading.counts[i]);
    fputs("]},", out);
}

/* Writes the member "responses", and a comma: the count of each status code that has occurred. Only
 * calls that run experts are included, so /route and the others are not. */
static void write_responses(FILE *out, const struct stats *stats)
{
    const char *joint = "";

    fputs("\"responses\":{", out);
    for (unsigned code = 0; code < STATUS_CODES; code++) {
        uint64_t count = stats->responses[CALL_FORWARD][code];
        if (count > 0) {
            fprintf(out, "%s\"%u\":%" PRIu64, joint, code, count);
            joint = ",";
        }
    }
    fputs("},", out);
}

/* Writes the member "look_ahead", and a comma. Its hit rate is null until there is a guess. */
static void write_look_ahead(FILE *out, const struct look_ahead_stats *counts)
{
    uint64_t hits = counts->hits, guesses = counts->guesses;

    fprintf(out, "\"look_ahead\":{\"warmed_layers\":%" PRIu64, (uint64_t)counts->warmed_layers);
    fprintf(out, ",\"guesses\":%" PRIu64 ",\"hits\":%" PRIu64 ",\"hit_rate\":%s", guesses, hits,
            guesses ? "" : "null");
    if (guesses)
        write_real(out, "", (double)hits / (double)guesses);
    fputs("},", out);
}

/* Writes counts with commas between them. */
static void write_counts(FILE *out, const _Atomic uint64_t *counts, size_t length)
{
    char text[4096];

    for (size_t i = 0; i < length;) {
        char *end = text;
        for (; i < length && end + DECIMAL_COUNT_ROOM < text + sizeof text; i++) {
            *end = ',';
            end = decimal_print_count(end + (i > 0), counts[i]);
        }
        fwrite(text, 1, (size_t)(end - text), out);
    }
}

/* Writes the member "layers", with each layer's index, tokens and tokens for each expert, and then
 * the member "tokens", the total over the layers. */
static void write_layers(FILE *out, const struct stats *stats)
{
    uint64_t total = 0;

    for (size_t i = 0; i < stats->model->layer_count; i++) {
        const struct moed_layer_info *layer = &stats->model->layers[i];
        uint64_t tokens = stats->layers[i].tokens;
        fprintf(out, "%s{\"index\":%u,\"tokens\":%" PRIu64 ",\"expert_tokens\":[",
                i ? "," : "\"layers\":[", layer->index, tokens);
        write_counts(out, stats->layers[i].expert_tokens, layer->experts);
        fputs("]}", out);
        total += tokens;
    }
    fprintf(out, "],\"tokens\":%" PRIu64, total);
}

/* Writes the whole JSON object for the service in context: the uptime, responses, queue, memory,
 * histograms, look-ahead and layers. */
static void write_stats(FILE *out, const void *context)
{
    const struct service *service = context;
    const struct stats *stats = service->stats;

    fprintf(out, "{\"uptime_seconds\":%.6f,", clock_now() - stats->started);
    write_responses(out, stats);
    fprintf(out, "\"queue\":{\"tokens\":%zu,\"max_tokens\":%u,\"active_requests\":%zu},",
            batcher_queued(service->batcher), service->options->max_queue_tokens,
            (size_t)service->active_calls);
    fprintf(out, "\"memory\":{\"resident_bytes\":%zu,\"weight_bytes\":%zu,", resident_bytes(),
            service->model->weight_bytes);
    fprintf(out, "\"buffer_bytes\":%zu,\"max_buffer_bytes\":%zu},", budget_used(service->budget),
            service->limits.buffer_bytes);
    write_histogram(out, "latency_seconds", &stats->latency_seconds);
    write_histogram(out, "queue_seconds", &stats->queue_seconds);
    fprintf(out, "\"batches\":%" PRIu64 ",", histogram_read(&stats->batch_requests).count);
    write_histogram(out, "batch_tokens", &stats->batch_tokens);
    write_histogram(out, "batch_requests", &stats->batch_requests);
    write_histogram(out, "batch_seconds", &stats->batch_seconds);
    write_look_ahead(out, &stats->look_ahead);
    write_layers(out, stats);
    fputs("}\n", out);
}

/* Replies with the daemon's running counts as JSON. */
enum status handle_stats(struct call *call, struct error *err)
{
    return reply_write(&call->reply, call->service->budget, JSON_TYPE, write_stats, call->service,
                       err);
}
