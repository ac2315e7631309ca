#include "experts/checkpoint/checkpoint.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/text.h"
#include "experts/checkpoint/adapter.h"
#include "experts/checkpoint/assemble.h"
#include "experts/checkpoint/folder.h"
#include "experts/checkpoint/gguf_content.h"
#include "experts/checkpoint/gguf_experts.h"
#include "experts/checkpoint/gguf_folder.h"
#include "experts/checkpoint/gguf_parts.h"
#include "experts/checkpoint/gguf_pieces.h"
#include "experts/checkpoint/hub.h"
#include "experts/checkpoint/model_file.h"
#include "experts/checkpoint/presets.h"
#include "experts/checkpoint/random_weights.h"
#include "experts/checkpoint/selection.h"

#define PRESET_PREFIX "preset:"
#define DEMO          "demo"

/* In all the chosen layers together. The largest released models have about 30,000. */
enum { MAX_TOTAL_EXPERTS = 1 << 18 };

/* A checkpoint, with all that it was made from. */
struct open_checkpoint {
    struct checkpoint checkpoint; /* first, so that a pointer to it can be cast to the whole */
    struct arena arena;
    struct catalog catalog;
    const char *folder;   /* of the safetensors files, or NULL if none are read */
    const char *hub_name; /* OWNER/NAME or OWNER/NAME:TAG, if the model was named so */
    json_t *json;         /* the config.json, or a GGUF's metadata */
    bool is_gguf_model;   /* the source is a GGUF with a sound header, and holds a model */
    struct model_config config;
    enum storage random_type;
    unsigned servable[MOED_MAX_LAYERS];
};

/* Names the model after the first length bytes of text. Unprintable bytes are replaced, because a
 * file's name can be any bytes but the model's name goes into JSON and logs. */
static enum status set_name(struct open_checkpoint *o, const char *text, size_t length,
                            struct error *err)
{
    char *name = arena_printf(&o->arena, "%.*s", (int)length, text);
    if (!name)
        return no_memory_to_open(err);
    make_printable(name);
    o->checkpoint.name = name;
    return OK;
}

/* Names the model after its folder. A folder in the hub's cache,
 * models--OWNER--NAME/snapshots/COMMIT, gives the name OWNER/NAME. */
static enum status name_after_folder(struct open_checkpoint *o, const char *folder,
                                     struct error *err)
{
    char path[PATH_MAX];

    if (!realpath(folder, path))
        return fail(err, ERR_SYSTEM, "%s: %s", folder, strerror(errno));
    const char *name = basename(path);
    char *repository = strstr(path, "/models--");
    char *snapshots = repository ? strstr(repository, "/snapshots/") : NULL;
    if (snapshots) {
        *snapshots = '\0';
        name = repository + strlen("/models--");
        char *dashes = strstr(name, "--");
        if (dashes) {
            *dashes = '/';
            memmove(dashes + 1, dashes + 2, strlen(dashes + 1));
        }
    }
    return set_name(o, name, strlen(name), err);
}

/* Reads the built-in config with this name, in any case, and names the model after it. Its weights
 * are random: f32 for the demo. An unknown name fails with a list of all the presets. */
static enum status open_preset(struct open_checkpoint *o, const char *name, struct error *err)
{
    const struct preset *preset = presets;

    error_set(err, "unknown preset \"%.100s\"; there are", name);
    for (; preset->name && strcasecmp(preset->name, name) != 0; preset++)
        error_set(err, "%s%s %s", err->message, preset == presets ? "" : ",", preset->name);
    if (!preset->name)
        return ERR_USAGE;

    o->checkpoint.name = preset->name;
    o->checkpoint.random_weights = true;
    if (strcmp(preset->name, DEMO) == 0)
        o->random_type = STORAGE_F32;
    TRY(file_parse_json(preset->config, strlen(preset->config), &o->json, err));
    return model_config_from_json(preset->name, o->json, false, &o->config, err);
}

/* Lists the tensors of a GGUF and of its other parts, and reads the config from its metadata. Names
 * the model after the file. Refuses --random-weights, and a GGUF that is no model. For some
 * architectures, the tensors then decide which layers have experts. */
static enum status open_gguf(struct open_checkpoint *o, const char *path, struct error *err)
{
    const char *file = basename(path);

    if (o->checkpoint.random_weights)
        return fail(err, ERR_USAGE, "%s: --random-weights takes a config.json, not a GGUF", path);
    o->json = json_object();
    if (!o->json)
        return no_memory_to_open(err);
    TRY(gguf_list(&o->catalog, path, o->json, err));
    o->checkpoint.index_path = o->catalog.path;
    TRY(set_name(o, file, gguf_stem_length(file), err));
    TRY(gguf_check_content(o->catalog.path, o->json, err));
    o->is_gguf_model = true;
    TRY(model_config_from_gguf(o->catalog.path, o->json, &o->config, err));
    if (o->config.traits & TRAIT_LAYERS_AS_STORED)
        gguf_find_expert_layers(&o->catalog, &o->config);
    return OK;
}

/* Reads a config file and, unless the weights are random, lists the safetensors beside it. Names
 * the model after the file, or after its folder if the file is config.json. */
static enum status open_config(struct open_checkpoint *o, const char *path, struct error *err)
{
    bool with_weights = !o->checkpoint.random_weights;
    const char *file = basename(path);
    const char *folder = path_folder(&o->arena, path);

    if (!folder)
        return no_memory_to_open(err);
    TRY(catalog_parse(&o->catalog, path, file_parse_json, &o->json, err));
    TRY(model_config_from_json(path, o->json, with_weights, &o->config, err));
    if (with_weights) {
        TRY(folder_list(&o->catalog, folder, o->json, err));
        o->folder = folder;
    }
    o->checkpoint.config_path = path;
    o->checkpoint.index_path = o->catalog.path == folder ? NULL : o->catalog.path;
    if (strcmp(file, "config.json") == 0)
        return name_after_folder(o, folder, err);
    return set_name(o, file, strlen(file) - (ends_with(file, ".json") ? strlen(".json") : 0), err);
}

/* Whether the config file at path names a weights file in transformers_weights. */
static bool names_its_weights(const char *path)
{
    json_auto_t *config = NULL;
    struct error ignored;

    return file_parse(path, file_parse_json, &config, NULL, &ignored) == OK &&
           json_is_string(json_object_get(config, "transformers_weights"));
}

/* Opens the safetensors model in a folder or, failing that, its one GGUF model. A config.json alone
 * does not decide, since GGUF repositories may have one too. A thin folder, and an adapter without
 * its model, are refused. */
static enum status open_folder(struct open_checkpoint *o, const char *path, struct error *err)
{
    const char *config = path_join(&o->arena, path, "config.json"), *gguf = NULL;
    struct listing folder;

    if (!config)
        return no_memory_to_open(err);
    TRY(listing_read(&o->arena, path, &folder, err));
    if (listing_has(&folder, "moed-thin.json") && !o->checkpoint.random_weights)
        return fail(
            err, ERR_INVALID,
            "%s is a thin folder, which has no experts; serve the checkpoint that moed-thin read",
            path);
    bool has_config = listing_has(&folder, "config.json");
    if (has_config && (o->checkpoint.random_weights || folder_has_safetensors(&folder) ||
                       names_its_weights(config)))
        return open_config(o, config, err);

    TRY(gguf_folder_choose(&o->arena, &folder, NULL, &gguf, err));
    if (gguf)
        return open_gguf(o, gguf, err);
    if (has_config)
        return open_config(o, config, err);
    if (listing_has(&folder, ADAPTER_CONFIG) && !folder_has_safetensors(&folder))
        return adapter_refuse_alone(path, err);
    return fail(err, ERR_NOT_FOUND,
                "%s: there is no config.json and no .gguf file; name the folder that has one (in "
                "the hub's cache, one under snapshots/)",
                path);
}

/* Opens the GGUF model in a folder that has this tag, such as "Q4_K_M", in its name. */
static enum status open_tagged(struct open_checkpoint *o, const char *path, const char *tag,
                               struct error *err)
{
    struct listing folder;
    const char *gguf;

    TRY(listing_read(&o->arena, path, &folder, err));
    TRY(gguf_folder_choose(&o->arena, &folder, tag, &gguf, err));
    if (!gguf)
        return fail(err, ERR_NOT_FOUND, "%s: no GGUF file has %s in its name", path, tag);
    return open_gguf(o, gguf, err);
}

/* Opens o->hub_name from the Hugging Face cache: the GGUF that its tag chooses, or else the model
 * in its snapshot's folder. The model is named hub_name. */
static enum status open_from_hub(struct open_checkpoint *o, struct error *err)
{
    const char *snapshot, *tag = hub_tag(o->hub_name);

    TRY(hub_find_snapshot(&o->arena, o->hub_name, &snapshot, err));
    enum status status = tag ? open_tagged(o, snapshot, tag, err) : open_folder(o, snapshot, err);
    o->checkpoint.name = o->hub_name;
    return status;
}

/* A file_parser that sets *is_gguf if the file begins as a GGUF does, and fails if it begins as
 * safetensors do. Some tools store GGUF files under their hashes, so the name is not enough. */
static enum status sniff_gguf(const void *bytes, size_t size, void *is_gguf, struct error *err)
{
    const char *start = bytes;

    *(bool *)is_gguf |= size >= 4 && memcmp(start, "GGUF", 4) == 0;
    if (!*(bool *)is_gguf && size > 8 && start[7] == '\0' && start[8] == '{')
        return fail(err, ERR_INVALID, "safetensors need their config.json; name the folder");
    return OK;
}

/* Fills o's config and catalog from what the user named: a preset, folder, GGUF or config file, or
 * else a repository in the Hugging Face cache. An adapter, a bare safetensors file and a GGUF that
 * was cut into pieces are refused. */
static enum status open_source(struct open_checkpoint *o, const char *model, struct error *err)
{
    struct stat file;

    if (starts_with(model, PRESET_PREFIX))
        return open_preset(o, model + strlen(PRESET_PREFIX), err);
    if (stat(model, &file) == 0 && S_ISDIR(file.st_mode))
        return open_folder(o, model, err);
    if (!path_exists(model)) {
        TRY(gguf_refuse_pieces(&o->arena, model, err));
        if (hub_is_name(model)) {
            o->hub_name = model;
            return open_from_hub(o, err);
        }
        return fail(err, ERR_NOT_FOUND,
                    "%s: %s; a model is a downloaded folder, a config.json, a .gguf file, "
                    "OWNER/NAME or preset:NAME",
                    model, strerror(ENOENT));
    }
    if (is_adapter_file(basename(model)))
        return adapter_refuse_alone(model, err);

    bool is_gguf = ends_with(model, ".gguf") || gguf_joined_length(model);
    TRY(file_parse(model, sniff_gguf, &is_gguf, NULL, err));
    return is_gguf ? open_gguf(o, model, err) : open_config(o, model, err);
}

/* Describes the layer with this index: its routing rule, its array of experts in the arena, and its
 * weights. Those are the catalog's tensors (only the routed experts', in an experts-only model), or
 * random. */
static enum status make_layer(struct open_checkpoint *o, unsigned index, struct stored_layer *layer,
                              struct error *err)
{
    const struct model_config *config = &o->config;

    layer->index = index;
    layer->weights_scale_input = config->traits & TRAIT_SCALES_INPUT;
    if (config->traits & TRAIT_EXPERTS_ONLY)
        return gguf_experts_layer(&o->catalog, o->json, config, layer, err);
    layer->rule = model_config_rule(config, index);
    layer->averages_shared = config->traits & TRAIT_AVERAGES_SHARED;
    layer->router_norm_epsilon = config->router_norm_epsilon;
    layer->experts = arena_alloc(&o->arena, layer->rule.experts, sizeof *layer->experts);
    if (!layer->experts)
        return no_memory_to_open(err);
    if (!o->checkpoint.random_weights)
        return assemble_layer(&o->catalog, config, layer, err);
    random_layer(config, o->random_type, layer);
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
        TRY(select_layers(asked ? asked : "all", &o->config, chosen, err));
    if (o->folder)
        TRY(adapter_check(&o->arena, o->folder, &o->config, chosen, err));
    c->layer_count = list_layers(chosen, indexes);
    if (c->layer_count * o->config.rule.experts > MAX_TOTAL_EXPERTS)
        return fail(
            err, ERR_TOO_LARGE,
            "%s: %zu layers of %u experts pass the limit of %d in all; choose fewer --layers",
            c->name, c->layer_count, o->config.rule.experts, MAX_TOTAL_EXPERTS);

    c->layers = arena_alloc(&o->arena, c->layer_count, sizeof *c->layers);
    if (!c->layers)
        return no_memory_to_open(err);
    for (size_t i = 0; i < c->layer_count; i++)
        TRY(make_layer(o, indexes[i], &c->layers[i], err));
    c->open_files = catalog_open_files(&o->catalog);
    return OK;
}

/* Gives the checkpoint o->config's model type, width and list of servable layers, and then
 * describes the chosen layers. Fails if no layer is servable. model is for the message. */
static enum status follow_config(struct open_checkpoint *o, const char *model, const char *layers,
                                 struct error *err)
{
    struct checkpoint *c = &o->checkpoint;

    c->model_type = o->config.model_type;
    c->d_model = o->config.d_model;
    c->servable = o->servable;
    c->servable_count = list_layers(o->config.servable, o->servable);
    if (!c->servable_count)
        return fail(err, ERR_INVALID, "%s: by its config, none of its %u layers has experts", model,
                    o->config.layers);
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
    const struct model_config *config = &o->config;

    if (config->traits & (TRAIT_UNKNOWN | TRAIT_DENSE))
        return arena_printf(
            &o->arena, "moed does not know the architecture \"%s\"%s, so only /experts is served",
            config->model_type, config->traits & TRAIT_DENSE ? " with experts" : "");
    return arena_printf(&o->arena, "only /experts is served of this \"%s\" model, because %s",
                        config->model_type, without_path(&o->catalog, refusal));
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
    TRY(gguf_experts_survey(&o->catalog, o->json, &o->config, err));
    return follow_config(o, o->catalog.path, layers, err);
}

/* Opens the model that options name, or else the demo, with its whole blocks. If that refuses a
 * GGUF that has expert tensors, opens it as experts-only instead. */
static enum status fill(struct open_checkpoint *o, const struct checkpoint_options *options,
                        struct error *err)
{
    const char *model = arena_copy(&o->arena, options->model ? options->model : PRESET_PREFIX DEMO);

    if (!model)
        return no_memory_to_open(err);
    o->catalog.arena = &o->arena;
    o->random_type = STORAGE_BF16;
    o->checkpoint.random_weights = options->random_weights;

    enum status status = open_source(o, model, err);
    bool has_config = status == OK;
    if (has_config)
        status = follow_config(o, model, options->layers, err);

    /* If the config was understood and a part of a split GGUF is missing, keep the first refusal:
     * it says which part to download. */
    if (status != ERR_INVALID || !o->is_gguf_model || (has_config && o->catalog.part_error))
        return status;
    if (!o->catalog.part_error && !gguf_has_experts(&o->catalog))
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
    if (status == ERR_NOT_FOUND && o->hub_name)
        hub_advise_download(o->hub_name, err);
    if (status == OK)
        *checkpoint = &o->checkpoint;
    else
        checkpoint_close(&o->checkpoint);
    return status;
}

enum status checkpoint_check_unchanged(const struct checkpoint *checkpoint, struct error *err)
{
    return catalog_check_unchanged(&((const struct open_checkpoint *)checkpoint)->catalog, err);
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    struct open_checkpoint *o = (struct open_checkpoint *)checkpoint;

    if (!o)
        return;
    catalog_close(&o->catalog);
    json_decref(o->json);
    arena_release(&o->arena);
    free(o);
}
