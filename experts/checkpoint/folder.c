#include "experts/checkpoint/folder.h"

#include <limits.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json_cursor.h"
#include "base/text.h"
#include "experts/checkpoint/adapter.h"

#define WEIGHTS_ENDING ".safetensors"
#define INDEX_ENDING   WEIGHTS_ENDING ".index.json"
#define SINGLE_FILE    "model" WEIGHTS_ENDING
#define INDEX_FILE     "model" INDEX_ENDING

/* The state of reading model.safetensors.index.json into a catalog. An index can list 200,000
 * tensors, so it is read as a stream, and no JSON tree is built. */
struct index {
    struct catalog *catalog;
    const char *folder;
    void *files; /* a tsearch tree of the files that the index has named so far */
    bool has_map;
};

static int by_base_name(const void *a, const void *b)
{
    return strcmp(((const struct catalog_file *)a)->base_name,
                  ((const struct catalog_file *)b)->base_name);
}

/* For tdestroy: the tree's entries belong to the arena, so nothing is freed. */
static void leave_to_arena(UNUSED void *file)
{
}

/* The catalog's entry for the file with this name, added if the index has not named it before. NULL
 * if memory ran out. */
static struct catalog_file *file_named(struct index *index, const char *name)
{
    struct catalog *c = index->catalog;
    struct catalog_file **found =
        tfind(&(struct catalog_file){.base_name = name}, &index->files, by_base_name);

    if (found)
        return *found;
    struct catalog_file *file =
        catalog_add_unread_file(c, path_join(c->arena, index->folder, name));
    return file && tsearch(file, &index->files, by_base_name) ? file : NULL;
}

/* Reads one member of weight_map, "tensor": "file", into the catalog. Fails unless the file is a
 * plain name, with no folder. */
static enum status read_placement(void *context, const char *tensor, struct json_cursor *cursor,
                                  struct error *err)
{
    struct index *index = context;
    char file[MAX_KEY];

    TRY(cursor_string(cursor, "a file's name", file, err));
    if (!*file || strchr(file, '/'))
        return fail(err, ERR_INVALID, "tensor %s must be in a file of the same folder", tensor);
    return catalog_add_indexed_tensor(index->catalog, file_named(index, file), tensor, err);
}

/* Reads the index's weight_map, and skips any other member. */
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

/* A file_parser that adds the tensors of an index's weight_map to the catalog, and fails if there
 * is no weight_map. context is a struct index. */
static enum status parse_index(const void *bytes, size_t size, void *context, struct error *err)
{
    struct json_cursor cursor = cursor_over(bytes, size);
    struct index *index = context;

    TRY(cursor_object(&cursor, read_index_member, index, err));
    TRY(cursor_end(&cursor, "the end", err));
    return index->has_map ? OK : fail(err, ERR_INVALID, "it has no weight_map; download it again");
}

/* Whether file is named NAME-00001-of-0000N.safetensors, and the folder has all N such files. */
static bool begins_complete_set(const struct listing *folder, const char *file)
{
    const char *number = strstr(file, "-00001-of-");
    char sibling[NAME_MAX + 1];

    if (!number || !ends_with(file, WEIGHTS_ENDING))
        return false;
    const char *total = number + strlen("-00001-of-");
    for (unsigned long i = strtoul(total, NULL, 10); i > 1; i--) {
        snprintf(sibling, sizeof sibling, "%.*s-%05lu-of-%s", (int)(number - file), file, i, total);
        if (!listing_has(folder, sibling))
            return false;
    }
    return true;
}

/* The first file of a complete numbered set that is in the folder but not in the index, or NULL.
 * Such a set shows that the index is stale: a tool that saves a model may copy its old index. */
static const char *find_unindexed_set(const struct index *index)
{
    struct listing folder;
    struct error ignored;

    if (listing_read(index->catalog->arena, index->folder, &folder, &ignored) != OK)
        return NULL;
    for (size_t i = 0; i < folder.count; i++) {
        const char *file = folder.files[i];
        if (begins_complete_set(&folder, file) &&
            !tfind(&(struct catalog_file){.base_name = file}, &index->files, by_base_name))
            return file;
    }
    return NULL;
}

/* Adds the tensors that the index at c->path lists, without opening their files. Also sets
 * c->unindexed, if the folder has a complete set of files that the index omits. */
static enum status add_index(struct catalog *c, const char *folder, struct error *err)
{
    struct index index = {.catalog = c, .folder = folder};
    enum status status = catalog_parse(c, c->path, parse_index, &index, err);

    c->unindexed = find_unindexed_set(&index);
    tdestroy(index.files, leave_to_arena);
    return status;
}

/* Whether file is named as a safetensors file, and is no adapter's. */
static bool is_weights_file(const char *file)
{
    return ends_with(file, WEIGHTS_ENDING) && !is_adapter_file(file);
}

bool folder_has_safetensors(const struct listing *folder)
{
    for (size_t i = 0; i < folder->count; i++)
        if (is_weights_file(folder->files[i]) || ends_with(folder->files[i], INDEX_ENDING))
            return true;
    return false;
}

/* Whether file is named as PyTorch weights are, and is no adapter and no trainer's state. */
static bool is_pickled_model(const char *file)
{
    return (ends_with(file, ".bin") || ends_with(file, ".pt") || ends_with(file, ".pth")) &&
           !is_adapter_file(file) &&
           !is_among(file, "training_args.bin optimizer.pt scheduler.pt rng_state.pth");
}

/* Always fails, saying what the folder has in place of safetensors files. */
static enum status refuse_folder(const struct listing *folder, struct error *err)
{
    for (size_t i = 0; i < folder->count; i++) {
        const char *file = folder->files[i];
        if (ends_with(file, ".gguf"))
            return fail(err, ERR_INVALID, "%s: no safetensors files; to serve %s, name that file",
                        folder->folder, file);
        if (is_pickled_model(file))
            return fail(err, ERR_INVALID,
                        "%s/%s: a PyTorch pickle can run code, so moed does not read it; download "
                        "the safetensors files, or convert it with transformers' save_pretrained",
                        folder->folder, file);
    }
    if (listing_has(folder, ADAPTER_CONFIG))
        return adapter_refuse_alone(folder->folder, err);
    return fail(
        err, ERR_NOT_FOUND,
        "%s: no safetensors files in this folder; download the weights, or pass --random-weights",
        folder->folder);
}

/* Adds the tensors of every safetensors file in the folder at path, except an adapter's, and makes
 * the folder the catalog's path. Fails if there is no such file. */
static enum status add_every_file(struct catalog *c, const char *path, struct error *err)
{
    struct listing folder;
    bool any = false;

    c->path = path;
    TRY(listing_read(c->arena, path, &folder, err));
    for (size_t i = 0; i < folder.count; i++) {
        if (is_weights_file(folder.files[i])) {
            TRY(catalog_add_file(c, path_join(c->arena, path, folder.files[i]), NULL, err));
            any = true;
        }
    }
    return any ? OK : refuse_folder(&folder, err);
}

/* Adds the tensors of one safetensors file, or of an index, and makes that file the catalog's path.
 * ERR_NOT_FOUND if the folder has no such file. */
static enum status add_named_file(struct catalog *c, const char *folder, const char *file,
                                  struct error *err)
{
    c->path = path_join(c->arena, folder, file);
    if (!c->path)
        return no_memory_to_open(err);
    return ends_with(file, INDEX_ENDING) ? add_index(c, folder, err)
                                         : catalog_add_file(c, c->path, NULL, err);
}

/* Adds model.safetensors, or else the index, or else every safetensors file. The first two are in
 * transformers' order of preference. */
static enum status add_usual_files(struct catalog *c, const char *folder, struct error *err)
{
    enum status status = add_named_file(c, folder, SINGLE_FILE, err);

    if (status == ERR_NOT_FOUND)
        status = add_named_file(c, folder, INDEX_FILE, err);
    return status == ERR_NOT_FOUND ? add_every_file(c, folder, err) : status;
}

/* Whether a path is absolute or has a "..", so that it could lead out of the model's folder. */
static bool leaves_folder(const char *file)
{
    return file[0] == '/' || starts_with(file, "../") || strstr(file, "/../");
}

/* Adds the weights file or index that the config names. file is the value of transformers_weights,
 * or NULL if that value is not a string. Fails unless it names a safetensors file or an index that
 * exists inside the folder. */
static enum status add_configured_file(struct catalog *c, const char *folder, const char *file,
                                       struct error *err)
{
    if (!file || leaves_folder(file) ||
        !(ends_with(file, WEIGHTS_ENDING) || ends_with(file, INDEX_ENDING)))
        return fail(err, ERR_INVALID,
                    "%s: the config's transformers_weights must name a " WEIGHTS_ENDING
                    " or " INDEX_ENDING " file inside this folder",
                    folder);

    enum status status = add_named_file(c, folder, file, err);
    if (status == ERR_NOT_FOUND)
        return fail(err, status,
                    "%s: the config's transformers_weights names this file, but it is missing; "
                    "download it, or remove that key",
                    c->path);
    return status;
}

enum status folder_list(struct catalog *c, const char *folder, const json_t *config,
                        struct error *err)
{
    const json_t *file = json_object_get(config, "transformers_weights");

    if (file && !json_is_null(file))
        TRY(add_configured_file(c, folder, json_string_value(file), err));
    else
        TRY(add_usual_files(c, folder, err));
    return catalog_sort(c, err);
}
