/* inspect_shards.c - the report of `moed inspect --nodes`: each node's layers, memory and files.
 * moed.h does not say which files hold a layer, so this reads the engine's own checkpoint. */
#include <limits.h>
#include <stdio.h>

#include "base/text.h"
#include "experts/api/handles.h"
#include "server/commands/shards.h"

/* Adds the path's last component to files, which is a JSON object used as a set. A NULL path adds
 * nothing. Like each note_ function below, it returns false only if memory runs out. */
static bool note_file(json_t *files, const char *path)
{
    if (!path)
        return true;

    const char *name = basename(path);
    return json_object_get(files, name) || json_object_set_nocheck(files, name, json_null()) == 0;
}

/* Adds to the set the names of the files that hold a matrix's values and all that decodes them. */
static bool note_stored(json_t *files, const struct stored *s)
{
    return note_file(files, s->values.path) && note_file(files, s->scales.path) &&
           note_file(files, s->zeros.path) && note_file(files, s->matrix_scale.path) &&
           note_file(files, s->groups.path);
}

/* Adds to the set the names of the files that hold a projection's matrix, bias and scale. */
static bool note_projection(json_t *files, const struct stored_projection *p)
{
    return note_stored(files, &p->matrix) && note_stored(files, &p->bias) &&
           note_stored(files, &p->scale);
}

/* Adds to the set the names of the files that hold an expert's three projections. */
static bool note_expert(json_t *files, const struct stored_expert *e)
{
    return note_projection(files, &e->gate) && note_projection(files, &e->up) &&
           note_projection(files, &e->down);
}

/* Adds to the set the names of the files that hold any of a layer's tensors. */
static bool note_layer(json_t *files, const struct stored_layer *layer)
{
    for (size_t e = 0; e < layer->rule.experts; e++)
        if (!note_expert(files, &layer->experts[e]))
            return false;
    return note_projection(files, &layer->router) && note_stored(files, &layer->selection_bias) &&
           note_expert(files, &layer->shared) && note_projection(files, &layer->shared_gate) &&
           note_stored(files, &layer->weight_factors) &&
           note_stored(files, &layer->token_experts) && note_stored(files, &layer->router_norm) &&
           note_projection(files, &layer->latent_in) && note_projection(files, &layer->latent_out);
}

/* A new JSON list of the names of the files that a daemon opens for a shard: the config, the index,
 * and those that hold the shard's layers. NULL if memory runs out. */
static json_t *list_files(const struct checkpoint *checkpoint, const struct shard_plan *shard)
{
    json_auto_t *files = json_object(), *list = json_array();
    bool ok = note_file(files, checkpoint->config_path) && note_file(files, checkpoint->index_path);

    for (size_t i = 0; i < shard->layer_count; i++)
        ok = ok && note_layer(files, &checkpoint->layers[shard->first_layer + i]);
    for (void *at = json_object_iter(files); at; at = json_object_iter_next(files, at)) {
        char name[NAME_MAX + 1];
        snprintf(name, sizeof name, "%s", json_object_iter_key(at));
        make_printable(name);
        ok = ok && json_array_append_new(list, json_string(name)) == 0;
    }
    return ok ? json_incref(list) : NULL;
}

/* Prints a node's number, memory, --layers and, unless weights is NULL, --weights on one line, and
 * then each of its files on a line of its own. */
static void print_node(size_t place, const struct shard_plan *shard, const char *weights,
                       const json_t *files)
{
    printf("node %-4zu %10s   --layers %s", place, size_text(shard->memory).text,
           shard->layers.text);
    printf(weights ? " --weights %s\n" : "\n", weights);
    for (size_t i = 0; i < json_array_size(files); i++)
        printf("%23s%s\n", "", json_string_value(json_array_get(files, i)));
}

enum status cluster_print(const struct options *options, const struct cluster *cluster,
                          struct error *err)
{
    const char *weights =
        options->engine.weights ? moed_weights_names[options->engine.weights] : NULL;
    json_auto_t *nodes = json_array();

    for (size_t i = 0; i < cluster->count; i++) {
        const struct shard_plan *shard = &cluster->shards[i];
        json_t *files = list_files(cluster->model->checkpoint, shard);
        json_t *node = json_pack("{ss sI so}", "layers", shard->layers.text, "memory_bytes",
                                 (json_int_t)shard->memory, "files", files);

        if (json_array_append_new(nodes, node) != 0)
            return fail(err, ERR_MEMORY, "no memory for the report");
        if (!options->json)
            print_node(i, shard, weights, files);
    }
    if (!options->json)
        return OK;

    json_auto_t *report =
        json_pack("{ss sO}", "name", moed_describe(cluster->model)->name, "nodes", nodes);
    if (json_dumpf(report, stdout, JSON_INDENT(2)) != 0 || putchar('\n') == EOF)
        return fail(err, ERR_SYSTEM, "cannot write the report");
    return OK;
}
