#include "experts/checkpoint/folder.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <search.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "experts/checkpoint/model_file.h"

#define SINGLE_FILE "model.safetensors"
#define INDEX_FILE  "model.safetensors.index.json"

static int by_path(const void *a, const void *b)
{
    return strcmp(((const struct shard *)a)->path, ((const struct shard *)b)->path);
}

/* known is a search tree of the shards so far. */
static struct shard *shard_named(struct catalog *c, void **known, const char *folder,
                                 const char *file)
{
    char path[PATH_MAX];

    snprintf(path, sizeof path, "%s/%s", folder, file);
    struct shard **found = tfind(&(struct shard){.path = path}, known, by_path);
    if (found)
        return *found;
    struct shard *shard = catalog_add_shard(c, arena_printf(c->arena, "%s", path));
    return shard && tsearch(shard, known, by_path) ? shard : NULL;
}

static void leave_to_arena(void *shard)
{
    (void)shard;
}

static enum status add_weight_map(struct catalog *c, void **known, const char *folder, json_t *map,
                                  struct error *err)
{
    if (!json_is_object(map))
        return fail(err, ERR_INVALID, "%s: it has no weight_map; download it again", c->path);
    for (void *at = json_object_iter(map); at; at = json_object_iter_next(map, at)) {
        const char *name = json_object_iter_key(at);
        const char *file = json_string_value(json_object_iter_value(at));
        if (!file || strchr(file, '/'))
            return fail(err, ERR_INVALID, "%s: tensor %s must be in a file of the same folder",
                        c->path, name);
        TRY(catalog_promise(c, shard_named(c, known, folder, file), name, err));
    }
    return OK;
}

static enum status add_index(struct catalog *c, const char *folder, struct error *err)
{
    void *known = NULL;
    json_t *index;

    TRY(file_parse(c->path, file_parse_json, &index, NULL, err));
    enum status status =
        add_weight_map(c, &known, folder, json_object_get(index, "weight_map"), err);
    tdestroy(known, leave_to_arena);
    json_decref(index);
    return status;
}

static enum status add_listed_files(struct catalog *c, DIR *listing, struct error *err)
{
    error_set(err, "%s: no safetensors files; download the weights, or pass --random-weights",
              c->path);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const char *file = entry->d_name;
        if (file[0] == '.' || strcmp(file, "training_args.bin") == 0)
            continue;
        if (ends_with(file, ".safetensors"))
            TRY(catalog_add_file(c, arena_printf(c->arena, "%s/%s", c->path, file), NULL, err));
        else if (ends_with(file, ".gguf"))
            error_set(err, "%s: no safetensors files; to serve %s, name that file", c->path, file);
        else if (ends_with(file, ".bin") || ends_with(file, ".pt") || ends_with(file, ".pth"))
            error_set(err,
                      "%s/%s: a PyTorch pickle can run code, so moed does not read it; download "
                      "the safetensors files, or convert it with transformers' save_pretrained",
                      c->path, file);
    }
    return c->shards ? OK : ERR_INVALID;
}

static enum status add_every_file(struct catalog *c, struct error *err)
{
    DIR *listing = opendir(c->path);

    if (!listing)
        return fail(err, ERR_SYSTEM, "%s: %s", c->path, strerror(errno));
    enum status status = add_listed_files(c, listing, err);
    closedir(listing);
    return status;
}

enum status folder_list(struct catalog *c, const char *folder, struct error *err)
{
    const char *single = arena_printf(c->arena, "%s/" SINGLE_FILE, folder);
    const char *index = arena_printf(c->arena, "%s/" INDEX_FILE, folder);

    if (!single || !index)
        return out_of_memory(err);
    if (access(single, F_OK) == 0) { /* transformers prefers it too */
        c->path = single;
        TRY(catalog_add_file(c, single, NULL, err));
    } else if (access(index, F_OK) == 0) {
        c->path = index;
        TRY(add_index(c, folder, err));
    } else {
        c->path = folder;
        TRY(add_every_file(c, err));
    }
    return catalog_sort(c, err);
}
