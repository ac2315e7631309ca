/* inspect.c - `moed inspect`: what a model would serve and in how much memory, from its headers. */
#include <stdlib.h>

#include "server/commands/commands.h"
#include "server/commands/inspection.h"
#include "server/commands/shards.h"

/* Divides the layers among several machines, and prints that plan or its HAProxy configuration. */
static enum status inspect_cluster(const struct options *options, const struct moed_model *model,
                                   struct error *err)
{
    struct cluster cluster;

    enum status status = cluster_plan(options, model, &cluster, err);
    if (status == OK && options->haproxy)
        status = cluster_print_haproxy(options->hosts, &cluster, err);
    else if (status == OK)
        status = cluster_print(options, &cluster, err);
    free(cluster.shards);
    return status;
}

/* Prints what one daemon would serve and the memory that it needs, as text or JSON. */
static enum status inspect_machine(const struct options *options, const struct moed_model *model,
                                   struct error *err)
{
    struct inspection inspection;

    TRY(inspection_make(options, model, &inspection, err));
    if (options->json)
        return inspection_print_json(&inspection, err);
    inspection_print_text(&inspection);
    return OK;
}

enum status inspect(const struct options *options, struct error *err)
{
    const bool cluster = options->nodes || options->node_gb || options->hosts || options->haproxy;
    struct moed_options asked = options->engine;
    struct moed_model *model;

    asked.weights = MOED_WEIGHTS_STORED;
    if (cluster && !asked.layers)
        asked.layers = "all"; /* of a preset too */
    TRY(moed_open(&asked, &model, err->message));
    enum status status = (cluster ? inspect_cluster : inspect_machine)(options, model, err);
    moed_close(model);
    return status;
}
