#include "server/commands/bench_report.h"

#include <math.h>
#include <string.h>

#include "base/text.h"
#include "experts/threads/pinning.h"

/* The heading -------------------------------------------------------------------------------- */

/* The bytes of all the last-level caches that the process can use. */
static size_t all_cache_bytes(void)
{
    return topology_cache_bytes(topology_get()->counts[SCOPE_CPU]);
}

/* The machine, and where the weights lie in it, as a new JSON object. */
static json_t *json_topology(struct moed_numa numa)
{
    const struct topology *t = topology_get();

    // clang-format off
    return json_pack("{si si si si si sI si ss?}",
        "cpus", (int)t->counts[SCOPE_CPU],
        "cores", (int)t->counts[SCOPE_CORE],
        "efficiency_cores", (int)t->tiers[TIER_SLOW],
        "nodes", (int)t->counts[SCOPE_NODE],
        "caches", (int)t->counts[SCOPE_CACHE],
        "cache_bytes", (json_int_t)all_cache_bytes(),
        "weight_nodes", (int)numa.nodes,
        "refusal", numa.refusal ? strerror(numa.refusal) : NULL);
    // clang-format on
}

static void print_topology(void)
{
    const struct topology *t = topology_get();

    printf("NUMA nodes: %u; last-level caches: %u, with %s in all; cores: %u",
           t->counts[SCOPE_NODE], t->counts[SCOPE_CACHE], size_text(all_cache_bytes()).text,
           t->counts[SCOPE_CORE]);
    if (t->tiers[TIER_SLOW])
        printf(", of which %u are efficiency cores", t->tiers[TIER_SLOW]);
    printf("; CPUs: %u\n", t->counts[SCOPE_CPU]);
}

/* Says how many NUMA nodes share the weights, if several do, or else that the kernel refused. */
static void print_numa(struct moed_numa numa)
{
    if (numa.refusal)
        printf("Cannot place the weights on %u NUMA nodes: %s\n", numa.nodes,
               strerror(numa.refusal));
    else if (numa.nodes > 1)
        printf("Each matrix is shared among %u NUMA nodes\n", numa.nodes);
}

enum status bench_report_begin(struct bench_report *report, const struct options *options,
                               const struct model *model, struct error *err)
{
    const char *name = model->checkpoint->name, *format = model->layers->format;
    const char *experts_only = model->checkpoint->experts_only;
    const char *kernels = isa_kernel_name(model->isa, model->layers->experts->up.matrix.format);
    const bool scales = options->thread_counts.count > 1;

    *report = (struct bench_report){.options = options};
    report->document = json_pack(
        "{ss ss? ss ss si so* s[]}", "model", name, "experts_only", experts_only, "format", format,
        "kernels", kernels, "threads", (int)options->threads, "topology",
        scales ? json_topology(model->sharing.numa) : NULL, scales ? "scaling" : "results");
    if (!report->document)
        return fail(err, ERR_MEMORY, "no memory for the report");
    report->teams = json_object_get(report->document, "scaling");
    report->results = json_object_get(report->document, "results");
    if (options->json)
        return OK;

    printf("%s: %s of %s weights, kernel %s, %s%u threads\n", name,
           size_text(model->layout.bytes).text, format, kernels, scales ? "up to " : "",
           options->threads);
    if (scales)
        print_topology();
    print_numa(model->sharing.numa);
    if (experts_only)
        printf("Timing the routed experts alone, with SiLU and random routing: %s\n", experts_only);
    printf("\n%s tokens         ms   tokens/s   limit ms   share  bound         GB/s    Gop/s%s\n",
           scales ? "threads" : "", scales ? "  speed-up" : "");
    return OK;
}

/* Teams -------------------------------------------------------------------------------------- */

/* What each thread of a team is pinned to. */
static const char *pin_of(unsigned threads)
{
    static const char *const names[SCOPE_COUNT] = {"cpu", "core", "cache", "node", "nothing"};

    return pinning_is_openmps() ? "openmp" : names[pinning_scope(threads)];
}

void bench_report_team(struct bench_report *report, const struct bandwidth_probe *probe)
{
    const struct spread *spread = &probe->seating->spread;

    report->threads = spread_threads(spread);
    if (!report->teams)
        return;

    json_t *team = json_pack("{si ss s[] s[]}", "threads", (int)report->threads, "pinned_to",
                             pin_of(report->threads), "nodes", "results");
    for (unsigned n = 0; n < spread->node_count; n++)
        json_array_append_new(
            json_object_get(team, "nodes"),
            json_pack("{so si sf}", "node",
                      spread->nodes[n] ? json_integer(spread->nodes[n]->os_index) : json_null(),
                      "threads", (int)(spread->first_seats[n + 1] - spread->first_seats[n]),
                      "bytes_per_second", probe_node_bandwidth(probe, n)));
    report->results =
        json_array_append_new(report->teams, team) == 0 ? json_object_get(team, "results") : NULL;
}

/* Prints a row for each of a team's nodes, from the team's JSON object. */
static void print_nodes(const json_t *team)
{
    const json_t *node;
    size_t n;

    json_array_foreach (json_object_get(team, "nodes"), n, node) {
        const json_t *number = json_object_get(node, "node");

        printf("%7.0f  %-9s ", json_number_value(json_object_get(team, "threads")),
               json_string_value(json_object_get(team, "pinned_to")));
        if (json_is_null(number))
            printf("%5s", "any");
        else
            printf("%5.0f", json_number_value(number));
        printf(" %12.0f %7.1f\n", json_number_value(json_object_get(node, "threads")),
               json_number_value(json_object_get(node, "bytes_per_second")) / 1e9);
    }
}

/* Rows --------------------------------------------------------------------------------------- */

void bench_report_row(struct bench_report *report, size_t nth, const struct timing *t)
{
    const unsigned tokens = report->options->tokens.values[nth];
    const double limit = fmax(t->memory_seconds, t->arithmetic_seconds);
    const char *bound = t->memory_seconds > t->arithmetic_seconds ? "memory" : "arithmetic";

    if (report->first_seconds[nth] == 0)
        report->first_seconds[nth] = t->seconds;
    const double speed_up = report->first_seconds[nth] / t->seconds;

    if (report->options->json) {
        // clang-format off
        json_array_append_new(report->results, json_pack("{si sf sf sf ss sf sf sf so*}",
            "tokens", (int)tokens,
            "ms", t->seconds * 1e3,
            "tokens_per_second", tokens / t->seconds,
            "limit_ms", limit * 1e3,
            "bound", bound,
            "share", limit / t->seconds,
            "bytes_per_second", t->bytes_per_second,
            "operations_per_second", t->operations_per_second,
            "speed_up", report->teams ? json_real(speed_up) : NULL));
        // clang-format on
        return;
    }
    if (report->teams)
        printf("%7u", report->threads);
    printf("%7u %10.3f %10.0f %10.3f %6.0f%%  %-10s %7.1f %8.0f", tokens, t->seconds * 1e3,
           tokens / t->seconds, limit * 1e3, limit / t->seconds * 100, bound,
           t->bytes_per_second / 1e9, t->operations_per_second / 1e9);
    if (report->teams)
        printf(" %9.2f", speed_up);
    putchar('\n');
    fflush(stdout);
}

void bench_report_end(const struct bench_report *report)
{
    if (report->options->json) {
        json_dumpf(report->document, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
        putchar('\n');
    } else if (report->teams) {
        puts("\nthreads  pinned to  node  its threads    GB/s");
        for (size_t i = 0; i < json_array_size(report->teams); i++)
            print_nodes(json_array_get(report->teams, i));
    }
}

void bench_report_destroy(struct bench_report *report)
{
    json_decref(report->document);
}
