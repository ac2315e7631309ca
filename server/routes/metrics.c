/* metrics.c - /metrics, in Prometheus's text format. */
#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "base/decimal.h"
#include "base/version.h"
#include "server/routes/routes.h"

/* Writes the HELP and TYPE lines that introduce a metric. */
static void declare(FILE *out, const char *name, const char *type, const char *help)
{
    fprintf(out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

/* Writes a gauge's HELP and TYPE lines, and its value. */
static void write_gauge(FILE *out, const char *name, size_t value, const char *help)
{
    declare(out, name, "gauge", help);
    fprintf(out, "%s %zu\n", name, value);
}

/* The same for a counter. */
static void write_counter(FILE *out, const char *name, uint64_t value, const char *help)
{
    declare(out, name, "counter", help);
    fprintf(out, "%s %" PRIu64 "\n", name, value);
}

/* Writes a histogram's HELP and TYPE lines, its cumulative buckets, its sum and its count. */
static void write_histogram(FILE *out, const char *name, const struct histogram *histogram,
                            const char *help)
{
    struct histogram_reading reading = histogram_read(histogram);
    uint64_t below = 0;

    declare(out, name, "histogram", help);
    for (size_t i = 0; i < histogram->bound_count; i++) {
        below += reading.counts[i];
        fprintf(out, "%s_bucket{le=\"%g\"} %" PRIu64 "\n", name, histogram->bounds[i], below);
    }
    fprintf(out, "%s_bucket{le=\"+Inf\"} %" PRIu64 "\n", name, reading.count);
    fprintf(out, "%s_sum %.15g\n%s_count %" PRIu64 "\n", name, reading.sum, name, reading.count);
}

/* Writes before, and then ="value" with the value escaped. */
static void write_label(FILE *out, const char *before, const char *value)
{
    fprintf(out, "%s=\"", before);
    for (; *value; value++) {
        if (strchr("\\\"\n", *value))
            fputc('\\', out);
        fputc(*value == '\n' ? 'n' : *value, out);
    }
    fputc('"', out);
}

/* Writes moed_info, whose labels give the model's name and type, the instruction set and moed's
 * version. */
static void write_info(FILE *out, const struct service *service)
{
    declare(out, "moed_info", "gauge", "Always 1; the labels say what is served.");
    write_label(out, "moed_info{model", service->name);
    write_label(out, ",model_type", service->model->model_type);
    write_label(out, ",isa", service->model->isa);
    write_label(out, ",version", MOED_VERSION);
    fputs("} 1\n", out);
}

/* Writes moed_requests_total, by kind of call and status code. A count of 0 is left out, except for
 * 200 and 503. */
static void write_responses(FILE *out, const struct stats *stats)
{
    static const char *const kinds[CALL_KINDS] = {"forward", "route", "other"};

    declare(out, "moed_requests_total", "counter", "Requests, by kind and HTTP status.");
    for (unsigned kind = 0; kind < CALL_KINDS; kind++)
        for (unsigned code = 0; code < STATUS_CODES; code++) {
            uint64_t count = stats->responses[kind][code];
            /* rate() misses the first step of a series that was not there as 0. */
            if (count > 0 || code == 200 || code == 503)
                fprintf(out, "moed_requests_total{kind=\"%s\",code=\"%u\"} %" PRIu64 "\n",
                        kinds[kind], code, count);
        }
}

/* Writes moed_tokens_total: for each layer, the tokens of the requests that ran its experts. */
static void write_tokens(FILE *out, const struct stats *stats)
{
    declare(out, "moed_tokens_total", "counter",
            "Tokens in answered forward and experts requests.");
    for (size_t i = 0; i < stats->model->layer_count; i++)
        fprintf(out, "moed_tokens_total{layer=\"%u\"} %" PRIu64 "\n", stats->model->layers[i].index,
                (uint64_t)stats->layers[i].tokens);
}

/* Writes moed_expert_tokens_total: the tokens sent to each expert of each layer. These lines are
 * nearly all of the text, so their common start is formatted only once for a layer. */
static void write_expert_tokens(FILE *out, const struct stats *stats)
{
    char line[64 + 2 * DECIMAL_COUNT_ROOM];

    declare(out, "moed_expert_tokens_total", "counter", "Tokens sent to each routed expert.");
    for (size_t i = 0; i < stats->model->layer_count; i++) {
        const struct moed_layer_info *layer = &stats->model->layers[i];
        int shared = sprintf(line, "moed_expert_tokens_total{layer=\"%u\",expert=\"", layer->index);
        for (unsigned e = 0; e < layer->experts; e++) {
            char *end = stpcpy(decimal_print_count(line + shared, e), "\"} ");
            end = stpcpy(decimal_print_count(end, stats->layers[i].expert_tokens[e]), "\n");
            fwrite_unlocked(line, 1, (size_t)(end - line), out);
        }
    }
}

/* Writes the gauges of readiness, the queue, the active requests, and memory. */
static void write_gauges(FILE *out, const struct service *service)
{
    write_gauge(out, "moed_ready", service->loaded && !service->draining,
                "1 once loaded and not draining.");
    write_gauge(out, "moed_queue_tokens", batcher_queued(service->batcher),
                "Tokens waiting to run.");
    write_gauge(out, "moed_queue_limit_tokens", service->options->max_queue_tokens,
                "The most tokens that may wait.");
    write_gauge(out, "moed_active_requests", service->active_calls,
                "Requests between their body's arrival and their reply's end.");
    write_gauge(out, "moed_weight_bytes", service->model->weight_bytes, "Memory for the weights.");
    write_gauge(out, "moed_buffer_bytes", budget_used(service->budget),
                "Memory that bodies and replies hold.");
    write_gauge(out, "moed_buffer_limit_bytes", service->limits.buffer_bytes,
                "The most memory that bodies and replies may hold.");
    write_gauge(out, "process_resident_memory_bytes", resident_bytes(), "Resident memory.");
}

/* Writes every metric but the series for each expert. */
static void write_summary(FILE *out, const void *context)
{
    const struct service *service = context;
    const struct stats *stats = service->stats;

    write_info(out, service);
    write_gauges(out, service);
    declare(out, "process_cpu_seconds_total", "counter", "CPU time of all threads.");
    fprintf(out, "process_cpu_seconds_total %.3f\n", (double)clock() / CLOCKS_PER_SEC);
    write_responses(out, stats);
    write_histogram(out, "moed_request_duration_seconds", &stats->latency_seconds,
                    "Time from an answered forward request's headers until its reply is ready.");
    write_histogram(out, "moed_queue_duration_seconds", &stats->queue_seconds,
                    "Time that an answered forward request spent waiting to run.");
    write_histogram(out, "moed_batch_tokens", &stats->batch_tokens, "Tokens in a batch.");
    write_histogram(out, "moed_batch_requests", &stats->batch_requests, "Requests in a batch.");
    write_histogram(out, "moed_batch_duration_seconds", &stats->batch_seconds,
                    "Time to compute a batch.");
    write_counter(out, "moed_look_ahead_warmed_layers_total", stats->look_ahead.warmed_layers,
                  "Pauses in which the next layer's likely experts were read into the cache.");
    write_counter(out, "moed_look_ahead_hits_total", stats->look_ahead.hits,
                  "Guessed experts that the next layer then used.");
    write_counter(out, "moed_look_ahead_guesses_total", stats->look_ahead.guesses,
                  "Experts guessed for a stream's next layer.");
    write_tokens(out, stats);
}

/* Writes every metric of the service in context, the series for each expert included. */
static void write_all(FILE *out, const void *context)
{
    const struct service *service = context;

    write_summary(out, service);
    write_expert_tokens(out, service->stats);
}

/* Replies with the metrics. ?experts=false leaves out the series for each expert. */
enum status handle_metrics(struct call *call, struct error *err)
{
    const char *experts = call_query(call, "experts");
    bool with_experts = !experts || strcmp(experts, "true") == 0;

    if (!with_experts && strcmp(experts, "false") != 0)
        return fail(err, ERR_INVALID, "?experts takes true or false, not \"%.40s\"", experts);
    return reply_write(&call->reply, call->service->budget,
                       "text/plain; version=0.0.4; charset=utf-8",
                       with_experts ? write_all : write_summary, call->service, err);
}
