/* shards.h - a model's layers shared out among machines, for `moed inspect --nodes`. */
#pragma once

#include "base/text.h"
#include "config/options.h"

/* Consecutive layers. Every replica of a shard is a daemon that loads just those. */
struct shard_plan {
    size_t first_layer, layer_count; /* entries of moed_model_info.layers */
    struct ranges layers;            /* for --layers */
    size_t memory;                   /* the least that its daemon needs */
};

struct cluster {
    const struct moed_model *model;
    struct shard_plan *shards;
    size_t count;
};

/* Divides the layers into shards, with the largest as small as it can be. There are as many as
 * --nodes or --hosts gives, or else the fewest that fit in --node-gb. It fails if a shard needs
 * more than --node-gb, or if there are more nodes than layers.
 *
 * The cluster borrows the model. Free cluster->shards afterwards, whatever the result. */
MUST_CHECK enum status cluster_plan(const struct options *options, const struct moed_model *model,
                                    struct cluster *cluster, struct error *err);

/* Prints each shard's layers, memory and files, as text or JSON. */
MUST_CHECK enum status cluster_print(const struct options *options, const struct cluster *cluster,
                                     struct error *err);

/* Prints a whole HAProxy configuration. hosts is such as "a+b,c:9000+d", where a and b are the
 * replicas of shard 0. Without hosts, shard N's replicas are the addresses of the name moed-N. */
MUST_CHECK enum status cluster_print_haproxy(const char *hosts, const struct cluster *cluster,
                                             struct error *err);
