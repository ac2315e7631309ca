/* shards.h - a model's layers shared out among machines, for `moed inspect --nodes`. */
#pragma once

#include "base/text.h"
#include "config/options.h"
#include "experts/checkpoint/checkpoint.h"

/* Consecutive layers. Every replica of a shard is a daemon that loads just those. */
struct shard_plan {
    struct checkpoint part; /* a view of the whole one */
    struct ranges layers;   /* for --layers */
    size_t memory;          /* the least that its daemon needs */
};

struct cluster {
    struct shard_plan *shards;
    size_t count;
};

/* Makes as many shards as the options ask for or imply, with the largest as small as it can be.
 * They borrow from the model. Free cluster->shards afterwards, whatever the result. */
MUST_CHECK enum status cluster_plan(const struct options *options, const struct moed_model *model,
                                    struct cluster *cluster, struct error *err);

/* Prints each shard's layers, memory and files, as text or JSON. */
MUST_CHECK enum status cluster_print(const struct options *options, const struct cluster *cluster,
                                     struct error *err);

/* Prints a whole HAProxy configuration. hosts is such as "a+b,c:9000+d", where a and b are the
 * replicas of shard 0. Without hosts, shard N's replicas are the addresses of the name moed-N. */
MUST_CHECK enum status cluster_print_haproxy(const char *hosts, const struct cluster *cluster,
                                             struct error *err);
