#include "server/commands/shards.h"

#include <stdlib.h>

#include "server/work/limits.h"

struct planner {
    const struct options *options;
    const struct moed_model *model;
    const struct moed_model_info *info;
    size_t layer_bytes[MOED_MAX_LAYERS], total_bytes;
};

/* The engine's memory for a daemon that serves count of the model's layers, from entry first. */
static enum status estimate(const struct planner *p, size_t first, size_t count,
                            struct moed_memory *memory, struct error *err)
{
    struct moed_scenario scenario = scenario_for(p->options, p->model, first, count);

    return moed_estimate(p->model, &scenario, memory, err->message);
}

/* Sets the bytes of weights of each layer, and their total. */
static enum status weigh_layers(struct planner *p, struct error *err)
{
    for (size_t i = 0; i < p->info->layer_count; i++) {
        struct moed_memory memory;

        TRY(estimate(p, i, 1, &memory, err));
        p->total_bytes += p->layer_bytes[i] = memory.weight_bytes;
    }
    return OK;
}

/* Gives each shard in turn as many consecutive layers as fit in capacity bytes of weights, but
 * leaves at least one layer for every later shard. Returns whether all the layers were placed. */
static bool deal(const struct planner *p, size_t capacity, struct cluster *cluster)
{
    size_t next = 0;

    for (size_t s = 0; s < cluster->count; s++) {
        size_t first = next, end = p->info->layer_count - (cluster->count - 1 - s);

        for (size_t room = capacity; next < end && p->layer_bytes[next] <= room; next++)
            room -= p->layer_bytes[next];
        cluster->shards[s].first_layer = first;
        cluster->shards[s].layer_count = next - first;
    }
    return next == p->info->layer_count;
}

/* Fills in a shard's text for --layers, and the memory that its daemon needs. */
static enum status describe_shard(const struct planner *p, struct shard_plan *shard,
                                  struct error *err)
{
    unsigned indexes[MOED_MAX_LAYERS];
    struct moed_memory memory;

    for (size_t i = 0; i < shard->layer_count; i++)
        indexes[i] = p->info->layers[shard->first_layer + i].index;
    shard->layers = layer_ranges(indexes, shard->layer_count);

    TRY(estimate(p, shard->first_layer, shard->layer_count, &memory, err));
    shard->memory = memory_needed(p->options, memory);
    return OK;
}

/* Divides the layers among cluster->count shards, by bisecting for the smallest capacity at which
 * all fit. Sets *most_memory to what the largest shard's daemon needs. */
static enum status split(const struct planner *p, struct cluster *cluster, size_t *most_memory,
                         struct error *err)
{
    size_t low = 0, high = p->total_bytes;

    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (deal(p, middle, cluster))
            high = middle;
        else
            low = middle + 1;
    }
    deal(p, high, cluster);

    *most_memory = 0;
    for (struct shard_plan *s = cluster->shards; s < cluster->shards + cluster->count; s++) {
        TRY(describe_shard(p, s, err));
        *most_memory = max_size(*most_memory, s->memory);
    }
    return OK;
}

/* Sets *nodes to the number of shards that --nodes or --hosts gives, or to 0 if neither does. Fails
 * if the two disagree. */
static enum status count_nodes(const struct options *options, size_t *nodes, struct error *err)
{
    size_t groups = options->hosts != NULL;

    for (const char *at = options->hosts; at && *at; at++)
        groups += *at == ',';
    if (groups && options->nodes && groups != options->nodes)
        return fail(err, ERR_USAGE,
                    "--hosts names %zu shards, but --nodes is %u; put , between shards and + "
                    "between a shard's replicas",
                    groups, options->nodes);
    *nodes = max_size(groups, options->nodes);
    return OK;
}

enum status cluster_plan(const struct options *options, const struct moed_model *model,
                         struct cluster *cluster, struct error *err)
{
    struct planner p = {.options = options, .model = model, .info = moed_describe(model)};
    size_t limit = options->node_gb ? max_size(1, options->node_gb * 0x1p30) : SIZE_MAX;
    size_t layers = p.info->layer_count, nodes, most_memory;

    *cluster = (struct cluster){model, calloc(layers, sizeof *cluster->shards), 0};
    if (!cluster->shards)
        return fail(err, ERR_MEMORY, "out of memory");
    TRY(count_nodes(options, &nodes, err));
    if (nodes > layers)
        return fail(err, ERR_USAGE, "%zu nodes cannot share %zu layers, as a layer is never split",
                    nodes, layers);
    TRY(weigh_layers(&p, err));

    cluster->count = nodes ? nodes : min_size(p.total_bytes / limit + 1, layers);
    for (;; cluster->count++) {
        TRY(split(&p, cluster, &most_memory, err));
        if (most_memory <= limit)
            return OK;
        if (nodes || cluster->count == layers)
            return fail(err, ERR_MEMORY, "on %zu nodes, one needs %s, but --node-gb allows %s; %s",
                        cluster->count, size_text(most_memory).text, size_text(limit).text,
                        cluster->count < layers ? "add nodes, or choose smaller --weights"
                                                : "choose smaller --weights");
    }
}
