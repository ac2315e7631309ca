/* bench.c - `moed bench`: a table, or JSON, of how fast a model's layers run here. */
#include <math.h>
#include <stdlib.h>

#include "base/text.h"
#include "experts/api/handles.h"
#include "experts/timing/timing.h"
#include "server/commands/commands.h"

enum { MOST_SIZES = 32, MOST_TOKENS = 1 << 16 };

struct sizes {
    size_t tokens[MOST_SIZES], count, largest;
};

/* Reads the batch sizes of --tokens, such as "1,64", into sizes, which starts zeroed. */
static enum status parse_sizes(const char *list, struct sizes *sizes, struct error *err)
{
    char *end = NULL;

    for (const char *at = list; !end || *end; at = end + 1) {
        size_t tokens = strtoul(at, &end, 10);
        if (tokens < 1 || tokens > MOST_TOKENS || (*end && *end != ',') ||
            sizes->count == MOST_SIZES)
            return fail(err, ERR_USAGE,
                        "--tokens takes up to %d batch sizes from 1 to %d, such as 1,64; not %s",
                        MOST_SIZES, MOST_TOKENS, list);
        sizes->tokens[sizes->count++] = tokens;
        sizes->largest = max_size(sizes->largest, tokens);
    }
    return OK;
}

/* The least time that the hardware allows a batch: the larger of its two bounds, in seconds. */
static double limit_of(const struct timing *t)
{
    return fmax(t->memory_seconds, t->arithmetic_seconds);
}

/* The name of the bound that limit_of takes. */
static const char *bound_of(const struct timing *t)
{
    return t->memory_seconds > t->arithmetic_seconds ? "memory" : "arithmetic";
}

/* Prints the table's row for one batch size: its time and tokens a second, the hardware's limit,
 * the share of that limit reached, which bound sets it, and the GB/s and Gop/s. */
static void print_row(size_t tokens, const struct timing *t)
{
    printf("%7zu %10.3f %10.0f %10.3f %6.0f%%  %-10s %7.1f %8.0f\n", tokens, t->seconds * 1e3,
           (double)tokens / t->seconds, limit_of(t) * 1e3, limit_of(t) / t->seconds * 100,
           bound_of(t), t->bytes_per_second / 1e9, t->operations_per_second / 1e9);
    fflush(stdout);
}

/* The figures of print_row as a new JSON object, with the share as a fraction and the rates
 * unscaled. */
static json_t *json_row(size_t tokens, const struct timing *t)
{
    return json_pack("{sI sf sf sf ss sf sf sf}", "tokens", (json_int_t)tokens, "ms",
                     t->seconds * 1e3, "tokens_per_second", (double)tokens / t->seconds, "limit_ms",
                     limit_of(t) * 1e3, "bound", bound_of(t), "share", limit_of(t) / t->seconds,
                     "bytes_per_second", t->bytes_per_second, "operations_per_second",
                     t->operations_per_second);
}

/* Times each batch size, and prints a table with a row for each, or else one JSON document. */
static enum status report(const struct options *options, const struct sizes *sizes,
                          const struct timing_setup *setup, struct error *err)
{
    const char *name = setup->model->checkpoint->name, *format = setup->model->layers->format;
    const char *experts_only = setup->model->checkpoint->experts_only;
    const char *kernels =
        isa_kernel_name(setup->model->isa, setup->model->layers->experts->up.matrix.format);
    json_t *results = json_array();
    json_auto_t *document =
        json_pack("{ss ss? ss ss si so}", "model", name, "experts_only", experts_only, "format",
                  format, "kernels", kernels, "threads", (int)options->threads, "results", results);

    if (!document)
        return fail(err, ERR_MEMORY, "no memory for the report");
    if (!options->json) {
        printf("%s: %s of %s weights, kernel %s, %u threads\n", name,
               size_text(setup->model->layout.bytes).text, format, kernels, options->threads);
        if (experts_only)
            printf("Timing the routed experts alone, with SiLU and random routing: %s\n",
                   experts_only);
        puts("\n tokens         ms   tokens/s   limit ms   share  bound         GB/s    Gop/s");
    }
    for (size_t i = 0; i < sizes->count; i++) {
        struct timing timing;
        TRY(time_batches(setup, sizes->tokens[i], &timing, err));
        if (options->json)
            json_array_append_new(results, json_row(sizes->tokens[i], &timing));
        else
            print_row(sizes->tokens[i], &timing);
    }
    if (options->json) {
        json_dumpf(document, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
        putchar('\n');
    }
    return OK;
}

/* Binds the threads to CPUs, loads the open model, and times it and prints the report. */
static enum status bench_model(const struct options *options, const struct sizes *sizes,
                               struct moed_model *engine, struct error *err)
{
    const struct model *model = engine->model;
    struct workspace_options scratch = {
        layer_demands(model->layers, model->layer_count, model->isa), options->threads,
        sizes->largest, team_create(options->threads)};
    struct bandwidth_probe probe = {0};
    struct timing_setup setup = {model, NULL, &probe, options->seconds, options->same_experts};

    if (!scratch.team)
        return fail(err, ERR_MEMORY, "out of memory");
    moed_pin_threads(options->threads);
    enum status status = moed_load(engine, options->threads, NULL, NULL, err->message);

    if (status == OK)
        status = workspace_create(&scratch, &setup.workspace, err);
    if (status == OK)
        status = probe_create(options->threads, &probe, err);
    if (status == OK)
        status = report(options, sizes, &setup, err);
    probe_destroy(&probe);
    workspace_destroy(setup.workspace);
    team_destroy(scratch.team);
    return status;
}

enum status bench(const struct options *options, struct error *err)
{
    struct sizes sizes = {0};
    struct moed_model *engine;

    TRY(parse_sizes(options->tokens, &sizes, err));
    TRY(moed_open(&options->engine, &engine, err->message));
    enum status status = bench_model(options, &sizes, engine, err);
    moed_close(engine);
    return status;
}
