#include "experts/checkpoint/checkpoint.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "experts/checkpoint/adapter.h"
#include "experts/checkpoint/assemble.h"
#include "experts/checkpoint/gguf_experts.h"
#include "experts/checkpoint/hub.h"
#include "experts/checkpoint/random_weights.h"
#include "experts/checkpoint/selection.h"
#include "experts/checkpoint/source.h"

/* In all the chosen layers together. The largest released models have about 30,000. */
enum { MAX_TOTAL_EXPERTS = 1 << 18 };

/* A checkpoint, with all that it was made from. */
struct open_checkpoint {
    struct checkpoint checkpoint; /* first, so that a pointer to it can be cast to the whole */
    struct model_source source;
    unsigned servable[MOED_MAX_LAYERS];
};

/* Describes the layer with this index: its routing rule, its array of experts in the arena, and its
 * weights. Those are the catalog's tensors (only the routed experts', in an experts-only model), or
 * random. */
static enum status make_layer(struct open_checkpoint *o, unsigned index, struct stored_layer *layer,
                              struct error *err)
{
    const struct model_config *config = &o->source.config;

    layer->index = index;
    layer->weights_scale_input = config->traits & TRAIT_SCALES_INPUT;
    if (config->traits & TRAIT_EXPERTS_ONLY)
        return gguf_experts_layer(&o->source.catalog, o->source.json, config, layer, err);
    layer->rule = model_config_rule(config, index);
    layer->averages_shared = config->traits & TRAIT_AVERAGES_SHARED;
    layer->router_norm_epsilon = config->router_norm_epsilon;
    layer->experts = arena_alloc(&o->source.arena, layer->rule.experts, sizeof *layer->experts);
    if (!layer->experts)
        return no_memory_to_open(err);
    if (!o->checkpoint.random_weights)
        return assemble_layer(&o->source.catalog, config, layer, err);
    random_layer(config, o->source.random_type, layer);
    return OK;
}

/* Describes each layer that asked (the text of --layers) chooses. If asked is NULL, that is every
 * layer, or only the first if the weights are random. Fails if an adapter in the folder changes
 * those layers, or if they have over MAX_TOTAL_EXPERTS in all. */
static enum status make_layers(struct open_checkpoint *o, const char *asked, struct error *err)
{
    struct checkpoint *c = &o->checkpoint;
    bool chosen[MOED_MAX_LAYERS] = {0};
    unsigned indexes[MOED_MAX_LAYERS];

    if (!asked && c->random_weights)
        chosen[c->servable[0]] = true;
    else
        TRY(select_layers(asked ? asked : "all", &o->source.config, chosen, err));
    if (o->source.folder)
        TRY(adapter_check(&o->source.arena, o->source.folder, &o->source.config, chosen, err));
    c->layer_count = list_layers(chosen, indexes);
    if (c->layer_count * o->source.config.rule.experts > MAX_TOTAL_EXPERTS)
        return fail(
            err, ERR_TOO_LARGE,
            "%s: %zu layers of %u experts pass the limit of %d in all; choose fewer --layers",
            c->name, c->layer_count, o->source.config.rule.experts, MAX_TOTAL_EXPERTS);

    c->layers = arena_alloc(&o->source.arena, c->layer_count, sizeof *c->layers);
    if (!c->layers)
        return no_memory_to_open(err);
    for (size_t i = 0; i < c->layer_count; i++)
        TRY(make_layer(o, indexes[i], &c->layers[i], err));
    c->open_files = catalog_open_files(&o->source.catalog);
    return OK;
}

/* Gives the checkpoint the source's name, paths, model type, width and list of servable layers, and
 * then describes the chosen layers. Fails if no layer is servable. */
static enum status follow_config(struct open_checkpoint *o, const char *layers, struct error *err)
{
    const struct model_source *s = &o->source;
    struct checkpoint *c = &o->checkpoint;

    c->name = s->name;
    c->config_path = s->config_path;
    c->index_path = s->index_path;
    c->random_weights = s->random_weights;
    c->model_type = s->config.model_type;
    c->d_model = s->config.d_model;
    c->servable = o->servable;
    c->servable_count = list_layers(s->config.servable, o->servable);
    if (!c->servable_count)
        return fail(err, ERR_INVALID, "%s: by its config, none of its %u layers has experts",
                    s->given, s->config.layers);
    return make_layers(o, layers, err);
}

/* The message without its leading "PATH: ", if PATH is one of the model's files. The reason why a
 * model is experts-only goes to the daemon's clients, who should not learn its paths. */
static const char *without_path(const struct catalog *c, const char *message)
{
    for (const struct catalog_file *file = c->files; file; file = file->next)
        if (starts_with(message, file->path) && starts_with(message + strlen(file->path), ": "))
            return message + strlen(file->path) + strlen(": ");
    return message;
}

/* The sentence that tells users why only the experts are served. refusal is the error that opening
 * the whole block gave. NULL if memory ran out. */
static char *explain_experts_only(struct open_checkpoint *o, const char *refusal)
{
    const struct model_config *config = &o->source.config;

    if (config->traits & (TRAIT_UNKNOWN | TRAIT_DENSE))
        return arena_printf(
            &o->source.arena,
            "moed does not know the architecture \"%s\"%s, so only /experts is served",
            config->model_type, config->traits & TRAIT_DENSE ? " with experts" : "");
    return arena_printf(&o->source.arena,
                        "only /experts is served of this \"%s\" model, because %s",
                        config->model_type, without_path(&o->source.catalog, refusal));
}

/* Opens a GGUF again, for its routed experts alone, after its whole block was refused. On entry,
 * err holds that refusal. The refusal becomes the reason in checkpoint.experts_only. */
static enum status open_experts_only(struct open_checkpoint *o, const char *layers,
                                     struct error *err)
{
    char *reason = explain_experts_only(o, err->message);

    if (!reason)
        return no_memory_to_open(err);
    make_printable(reason);
    o->checkpoint.experts_only = reason;
    TRY(gguf_experts_survey(&o->source.catalog, o->source.json, &o->source.config, err));
    return follow_config(o, layers, err);
}

/* Opens the model that options name, or else the demo, with its whole blocks. If that refuses a
 * GGUF that has expert tensors, opens it as experts-only instead. */
static enum status fill(struct open_checkpoint *o, const struct checkpoint_options *options,
                        struct error *err)
{
    const struct model_source *s = &o->source;
    enum status status = source_open(&o->source, options->model, options->random_weights, err);
    bool has_config = status == OK;
    if (has_config)
        status = follow_config(o, options->layers, err);

    /* If the config was understood and a part of a split GGUF is missing, keep the first refusal:
     * it says which part to download. */
    if (status != ERR_INVALID || !s->is_gguf_model || (has_config && s->catalog.part_error))
        return status;
    if (!s->catalog.part_error && !gguf_has_experts(&o->source.catalog))
        return status;
    return open_experts_only(o, options->layers, err);
}

enum status checkpoint_open(const struct checkpoint_options *options,
                            struct checkpoint **checkpoint, struct error *err)
{
    struct open_checkpoint *o = calloc(1, sizeof *o);
    if (!o)
        return no_memory_to_open(err);

    enum status status = fill(o, options, err);
    if (status == ERR_NOT_FOUND && o->source.hub_name)
        hub_advise_download(o->source.hub_name, err);
    if (status == OK)
        *checkpoint = &o->checkpoint;
    else
        checkpoint_close(&o->checkpoint);
    return status;
}

enum status checkpoint_check_unchanged(const struct checkpoint *checkpoint, struct error *err)
{
    return catalog_check_unchanged(&((const struct open_checkpoint *)checkpoint)->source.catalog,
                                   err);
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    struct open_checkpoint *o = (struct open_checkpoint *)checkpoint;

    if (!o)
        return;
    source_close(&o->source);
    free(o);
}
