#include "experts/checkpoint/source.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/text.h"
#include "experts/checkpoint/adapter.h"
#include "experts/checkpoint/folder.h"
#include "experts/checkpoint/gguf_content.h"
#include "experts/checkpoint/gguf_experts.h"
#include "experts/checkpoint/gguf_folder.h"
#include "experts/checkpoint/gguf_parts.h"
#include "experts/checkpoint/gguf_pieces.h"
#include "experts/checkpoint/hub.h"
#include "experts/checkpoint/presets.h"

#define PRESET_PREFIX "preset:"
#define DEMO          "demo"

/* Names the model after the first length bytes of text. Unprintable bytes are replaced, because a
 * file's name can be any bytes but the model's name goes into JSON and logs. */
static enum status set_name(struct model_source *s, const char *text, size_t length,
                            struct error *err)
{
    char *name = arena_printf(&s->arena, "%.*s", (int)length, text);
    if (!name)
        return no_memory_to_open(err);
    make_printable(name);
    s->name = name;
    return OK;
}

/* Names the model after its folder. A folder in the hub's cache,
 * models--OWNER--NAME/snapshots/COMMIT, gives the name OWNER/NAME. */
static enum status name_after_folder(struct model_source *s, const char *folder, struct error *err)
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
    return set_name(s, name, strlen(name), err);
}

/* Reads the built-in config with this name, in any case, and names the model after it. Its weights
 * are random: f32 for the demo. An unknown name fails with a list of all the presets. */
static enum status open_preset(struct model_source *s, const char *name, struct error *err)
{
    const struct preset *preset = presets;

    error_set(err, "unknown preset \"%.100s\"; there are", name);
    for (; preset->name && strcasecmp(preset->name, name) != 0; preset++)
        error_set(err, "%s%s %s", err->message, preset == presets ? "" : ",", preset->name);
    if (!preset->name)
        return ERR_USAGE;

    s->name = preset->name;
    s->random_weights = true;
    if (strcmp(preset->name, DEMO) == 0)
        s->random_type = STORAGE_F32;
    TRY(file_parse_json(preset->config, strlen(preset->config), &s->json, err));
    return model_config_from_json(preset->name, s->json, false, &s->config, err);
}

/* Lists the tensors of a GGUF and of its other parts, and reads the config from its metadata. Names
 * the model after the file. Refuses --random-weights, and a GGUF that is no model. For some
 * architectures, the tensors then decide which layers have experts. */
static enum status open_gguf(struct model_source *s, const char *path, struct error *err)
{
    const char *file = basename(path);

    if (s->random_weights)
        return fail(err, ERR_USAGE, "%s: --random-weights takes a config.json, not a GGUF", path);
    s->json = json_object();
    if (!s->json)
        return no_memory_to_open(err);
    TRY(gguf_list(&s->catalog, path, s->json, err));
    s->index_path = s->catalog.path;
    TRY(set_name(s, file, gguf_stem_length(file), err));
    TRY(gguf_check_content(s->catalog.path, s->json, err));
    s->is_gguf_model = true;
    TRY(model_config_from_gguf(s->catalog.path, s->json, &s->config, err));
    if (s->config.traits & TRAIT_LAYERS_AS_STORED)
        gguf_find_expert_layers(&s->catalog, &s->config);
    return OK;
}

/* Reads a config file and, unless the weights are random, lists the safetensors beside it. Names
 * the model after the file, or after its folder if the file is config.json. */
static enum status open_config(struct model_source *s, const char *path, struct error *err)
{
    bool with_weights = !s->random_weights;
    const char *file = basename(path);
    const char *folder = path_folder(&s->arena, path);

    if (!folder)
        return no_memory_to_open(err);
    TRY(catalog_parse(&s->catalog, path, file_parse_json, &s->json, err));
    TRY(model_config_from_json(path, s->json, with_weights, &s->config, err));
    if (with_weights) {
        TRY(folder_list(&s->catalog, folder, s->json, err));
        s->folder = folder;
    }
    s->config_path = path;
    s->index_path = s->catalog.path == folder ? NULL : s->catalog.path;
    if (strcmp(file, "config.json") == 0)
        return name_after_folder(s, folder, err);
    return set_name(s, file, strlen(file) - (ends_with(file, ".json") ? strlen(".json") : 0), err);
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
static enum status open_folder(struct model_source *s, const char *path, struct error *err)
{
    const char *config = path_join(&s->arena, path, "config.json"), *gguf = NULL;
    struct listing folder;

    if (!config)
        return no_memory_to_open(err);
    TRY(listing_read(&s->arena, path, &folder, err));
    if (listing_has(&folder, "moed-thin.json") && !s->random_weights)
        return fail(
            err, ERR_INVALID,
            "%s is a thin folder, which has no experts; serve the checkpoint that moed-thin read",
            path);
    bool has_config = listing_has(&folder, "config.json");
    if (has_config &&
        (s->random_weights || folder_has_safetensors(&folder) || names_its_weights(config)))
        return open_config(s, config, err);

    TRY(gguf_folder_choose(&s->arena, &folder, NULL, &gguf, err));
    if (gguf)
        return open_gguf(s, gguf, err);
    if (has_config)
        return open_config(s, config, err);
    if (listing_has(&folder, ADAPTER_CONFIG) && !folder_has_safetensors(&folder))
        return adapter_refuse_alone(path, err);
    return fail(err, ERR_NOT_FOUND,
                "%s: there is no config.json and no .gguf file; name the folder that has one (in "
                "the hub's cache, one under snapshots/)",
                path);
}

/* Opens the GGUF model in a folder that has this tag, such as "Q4_K_M", in its name. */
static enum status open_tagged(struct model_source *s, const char *path, const char *tag,
                               struct error *err)
{
    struct listing folder;
    const char *gguf;

    TRY(listing_read(&s->arena, path, &folder, err));
    TRY(gguf_folder_choose(&s->arena, &folder, tag, &gguf, err));
    if (!gguf)
        return fail(err, ERR_NOT_FOUND, "%s: no GGUF file has %s in its name", path, tag);
    return open_gguf(s, gguf, err);
}

/* Opens s->hub_name from the Hugging Face cache: the GGUF that its tag chooses, or else the model
 * in its snapshot's folder. The model is named hub_name. */
static enum status open_from_hub(struct model_source *s, struct error *err)
{
    const char *snapshot, *tag = hub_tag(s->hub_name);

    TRY(hub_find_snapshot(&s->arena, s->hub_name, &snapshot, err));
    enum status status = tag ? open_tagged(s, snapshot, tag, err) : open_folder(s, snapshot, err);
    s->name = s->hub_name;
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

enum status source_open(struct model_source *s, const char *model, bool random_weights,
                        struct error *err)
{
    struct stat file;

    s->catalog.arena = &s->arena;
    s->random_weights = random_weights;
    s->random_type = STORAGE_BF16;
    s->given = model = arena_copy(&s->arena, model ? model : PRESET_PREFIX DEMO);
    if (!model)
        return no_memory_to_open(err);
    if (starts_with(model, PRESET_PREFIX))
        return open_preset(s, model + strlen(PRESET_PREFIX), err);
    if (stat(model, &file) == 0 && S_ISDIR(file.st_mode))
        return open_folder(s, model, err);
    if (!path_exists(model)) {
        TRY(gguf_refuse_pieces(&s->arena, model, err));
        if (hub_is_name(model)) {
            s->hub_name = model;
            return open_from_hub(s, err);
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
    return is_gguf ? open_gguf(s, model, err) : open_config(s, model, err);
}

void source_close(struct model_source *s)
{
    catalog_close(&s->catalog);
    json_decref(s->json);
    arena_release(&s->arena);
}
