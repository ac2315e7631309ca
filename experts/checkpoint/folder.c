#include "experts/checkpoint/folder.h"

#include <dirent.h>
#include <errno.h>
#include <search.h>
#include <string.h>
#include <unistd.h>

#include "base/json_cursor.h"
#include "base/text.h"
#include "experts/checkpoint/model_file.h"

#define SINGLE_FILE "model.safetensors"
#define INDEX_FILE  "model.safetensors.index.json"

/* An index on its way into a catalog. It can list 200,000 tensors, so no tree is made of it. */
struct index {
    struct catalog *catalog;
    const char *folder;
    void *shards; /* a search tree of those named so far */
    bool has_map;
};

static int by_file(const void *a, const void *b)
{
    return strcmp(((const struct shard *)a)->file, ((const struct shard *)b)->file);
}

static void leave_to_arena(UNUSED void *shard)
{
}

static struct shard *shard_named(struct index *index, const char *file)
{
    struct catalog *c = index->catalog;
    struct shard **found = tfind(&(struct shard){.file = file}, &index->shards, by_file);

    if (found)
        return *found;
    struct shard *shard =
        catalog_add_shard(c, arena_printf(c->arena, "%s/%s", index->folder, file));
    return shard && tsearch(shard, &index->shards, by_file) ? shard : NULL;
}

static enum status read_placement(void *context, const char *tensor, struct json_cursor *cursor,
                                  struct error *err)
{
    struct index *index = context;
    char file[MAX_KEY];

    TRY(cursor_string(cursor, "a file's name", file, err));
    if (!*file || strchr(file, '/'))
        return fail(err, ERR_INVALID, "tensor %s must be in a file of the same folder", tensor);
    return catalog_promise(index->catalog, shard_named(index, file), tensor, err);
}

static enum status read_index_member(void *context, const char *key, struct json_cursor *cursor,
                                     struct error *err)
{
    struct index *index = context;

    if (strcmp(key, "weight_map") == 0) {
        index->has_map = true;
        return cursor_object(cursor, read_placement, index, err);
    }
    return cursor_skip(cursor, (size_t)MAX_JSON_MIB << 20, err);
}

static enum status parse_index(const void *bytes, size_t size, void *context, struct error *err)
{
    struct json_cursor cursor = cursor_over(bytes, size);
    struct index *index = context;

    TRY(cursor_object(&cursor, read_index_member, index, err));
    TRY(cursor_end(&cursor, "the end", err));
    return index->has_map ? OK : fail(err, ERR_INVALID, "it has no weight_map; download it again");
}

static enum status add_index(struct catalog *c, const char *folder, struct error *err)
{
    struct index index = {.catalog = c, .folder = folder};
    enum status status = file_parse(c->path, parse_index, &index, NULL, err);

    tdestroy(index.shards, leave_to_arena);
    return status;
}

static enum status add_listed_files(struct catalog *c, DIR *listing, struct error *err)
{
    error_set(
        err,
        "%s: no safetensors files in this folder; download the weights, or pass --random-weights",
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
        return no_memory_to_open(err);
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
