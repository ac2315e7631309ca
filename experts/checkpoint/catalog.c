#include "experts/checkpoint/catalog.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "experts/checkpoint/gguf.h"
#include "experts/checkpoint/model_file.h"
#include "experts/checkpoint/safetensors.h"

#define SINGLE_FILE "model.safetensors"
#define INDEX_FILE  "model.safetensors.index.json"

enum { PART_SUFFIX = sizeof "-00001-of-00002.gguf" - 1 };

/* One file's header, on its way into a list. */
struct reading {
    struct arena *arena;
    struct shard *shard;
    struct tensor_list *list;
    json_t *metadata; /* NULL for safetensors */
};

static enum status append(struct tensor_list *list, struct tensor tensor, struct error *err)
{
    if (!tensor.name)
        return out_of_memory(err);
    if (list->count == list->capacity) {
        size_t capacity = max_size(64, 2 * list->capacity);
        struct tensor *items = reallocarray(list->items, capacity, sizeof *items);
        if (!items)
            return out_of_memory(err);
        list->items = items;
        list->capacity = capacity;
    }
    list->items[list->count++] = tensor;
    return OK;
}

static enum status add_safetensor(void *context, const struct safetensor *t, struct error *err)
{
    const struct reading *r = context;
    struct tensor tensor = {
        .name = arena_printf(r->arena, "%s", t->name),
        .shard = r->shard,
        .type_name = t->dtype == DTYPE_OTHER ? arena_printf(r->arena, "%s", t->dtype_name)
                                             : dtypes[t->dtype].name,
        .storage = t->dtype == DTYPE_F32    ? STORAGE_F32
                   : t->dtype == DTYPE_F16  ? STORAGE_F16
                   : t->dtype == DTYPE_BF16 ? STORAGE_BF16
                                            : STORAGE_COUNT,
        .rank = t->rank,
        .offset = t->offset,
        .bytes = t->bytes,
    };
    for (size_t i = 0; i < MAX_RANK; i++)
        tensor.shape[i] = t->shape[i];
    return tensor.type_name ? append(r->list, tensor, err) : out_of_memory(err);
}

static enum status add_gguf_tensor(void *context, const struct gguf_tensor *t, struct error *err)
{
    const struct reading *r = context;
    struct tensor tensor = {
        .name = arena_printf(r->arena, "%s", t->name),
        .shard = r->shard,
        .type_name = t->type_name,
        .storage = t->storage,
        .rank = t->rank,
        .offset = t->offset,
        .bytes = t->bytes,
    };
    for (size_t i = 0; i < MAX_RANK; i++)
        tensor.shape[i] = t->shape[i];
    return append(r->list, tensor, err);
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const struct tensor *)a)->name, ((const struct tensor *)b)->name);
}

static int by_place(const void *left, const void *right)
{
    const struct tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static enum status refuse_overlap(struct tensor_list *list, size_t first, struct error *err)
{
    if (list->count == first)
        return OK;
    qsort(list->items + first, list->count - first, sizeof *list->items, by_place);
    for (const struct tensor *t = list->items + first + 1; t < list->items + list->count; t++)
        if (t->offset < t[-1].offset + t[-1].bytes)
            return fail(err, ERR_INVALID, "tensors %s and %s overlap", t[-1].name, t->name);
    return OK;
}

static enum status parse_header(const void *bytes, size_t size, void *context, struct error *err)
{
    struct reading *r = context;
    size_t first = r->list->count;
    enum status status = r->metadata ? gguf_parse(bytes, size, r->metadata, add_gguf_tensor, r, err)
                                     : safetensors_parse(bytes, size, add_safetensor, r, err);
    if (status == OK)
        status = refuse_overlap(r->list, first, err);
    if (status == ERR_INVALID)
        return fail(err, status, "%s; download the file again", err->message);
    return status;
}

/* Takes a path that arena_printf made, so it may be NULL. */
static struct shard *add_shard(struct catalog *c, const char *path)
{
    struct shard *shard = path ? arena_alloc(c->arena, 1, sizeof *shard) : NULL;

    if (shard) {
        *shard = (struct shard){.path = path, .fd = -1, .next = c->shards};
        c->shards = shard;
    }
    return shard;
}

static enum status add_file(struct catalog *c, const char *path, json_t *metadata,
                            struct error *err)
{
    struct reading r = {c->arena, add_shard(c, path), &c->tensors, metadata};
    return r.shard ? file_parse(path, parse_header, &r, &r.shard->fd, err) : out_of_memory(err);
}

static enum status sort_by_name(struct catalog *c, struct error *err)
{
    struct tensor *t = c->tensors.items;

    if (!t)
        return fail(err, ERR_INVALID, "%s: it has no tensors", c->path);
    qsort(t, c->tensors.count, sizeof *t, by_name);
    for (size_t i = 1; i < c->tensors.count; i++)
        if (by_name(&t[i - 1], &t[i]) == 0)
            return fail(err, ERR_INVALID, "%s: tensor %s is also in %s; keep only one copy",
                        t[i].shard->path, t[i].name, t[i - 1].shard->path);
    return OK;
}

/* Indexes list a shard's tensors together, so the search nearly always ends at once. */
static struct shard *shard_named(struct catalog *c, const char *folder, const char *file)
{
    for (struct shard *shard = c->shards; shard; shard = shard->next)
        if (strcmp(shard->path + strlen(folder) + 1, file) == 0)
            return shard;
    return add_shard(c, arena_printf(c->arena, "%s/%s", folder, file));
}

static enum status add_weight_map(struct catalog *c, const char *folder, json_t *map,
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
        struct shard *shard = shard_named(c, folder, file);
        if (!shard)
            return out_of_memory(err);
        struct tensor tensor = {.name = arena_printf(c->arena, "%s", name), .shard = shard};
        TRY(append(&c->tensors, tensor, err));
    }
    return OK;
}

static enum status add_index(struct catalog *c, const char *folder, struct error *err)
{
    json_t *index;

    TRY(file_parse(c->path, file_parse_json, &index, NULL, err));
    enum status status = add_weight_map(c, folder, json_object_get(index, "weight_map"), err);
    json_decref(index);
    return status;
}

static enum status add_listed_files(struct catalog *c, DIR *listing, struct error *err)
{
    error_set(err, "%s: no safetensors files; download the weights, or pass --random-weights",
              c->path);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const char *file = entry->d_name;
        if (file[0] == '.')
            continue;
        if (ends_with(file, ".safetensors"))
            TRY(add_file(c, arena_printf(c->arena, "%s/%s", c->path, file), NULL, err));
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

enum status catalog_open_folder(struct catalog *c, const char *folder, struct error *err)
{
    const char *single = arena_printf(c->arena, "%s/" SINGLE_FILE, folder);
    const char *index = arena_printf(c->arena, "%s/" INDEX_FILE, folder);

    if (!single || !index)
        return out_of_memory(err);
    if (access(single, F_OK) == 0) { /* transformers prefers it too */
        c->path = single;
        TRY(add_file(c, single, NULL, err));
    } else if (access(index, F_OK) == 0) {
        c->path = index;
        TRY(add_index(c, folder, err));
    } else {
        c->path = folder;
        TRY(add_every_file(c, err));
    }
    return sort_by_name(c, err);
}

/* The number of parts that a path's ending announces, or 0. */
static unsigned gguf_parts(const char *path)
{
    size_t length = strlen(path);
    char count[6];
    int end = 0;

    if (length < PART_SUFFIX ||
        sscanf(path + length - PART_SUFFIX, "-%*5[0-9]-of-%5[0-9].gguf%n", count, &end) != 1)
        return 0;
    return end == PART_SUFFIX ? (unsigned)strtoul(count, NULL, 10) : 0;
}

size_t gguf_stem_length(const char *path)
{
    if (gguf_parts(path))
        return strlen(path) - PART_SUFFIX;
    return strlen(path) - (ends_with(path, ".gguf") ? strlen(".gguf") : 0);
}

static enum status add_later_part(struct catalog *c, const char *path, struct error *err)
{
    json_t *metadata = json_object();
    enum status status = metadata ? add_file(c, path, metadata, err) : out_of_memory(err);

    json_decref(metadata);
    if (status == ERR_NOT_FOUND && !c->absent)
        c->absent = path;
    return status == ERR_NOT_FOUND ? OK : status;
}

static const char *part_path(struct catalog *c, const char *path, unsigned part)
{
    return arena_printf(c->arena, "%.*s-%05u-of-%05u.gguf", (int)gguf_stem_length(path), path, part,
                        gguf_parts(path));
}

enum status catalog_open_gguf(struct catalog *c, const char *path, json_t *metadata,
                              struct error *err)
{
    unsigned parts = gguf_parts(path);

    c->path = parts ? part_path(c, path, 1) : arena_printf(c->arena, "%s", path);
    TRY(add_file(c, c->path, metadata, err));

    double stated = json_number_value(json_object_get(metadata, "split.count"));
    if (stated > 1 && stated != parts)
        return fail(err, ERR_INVALID,
                    "%s: it is one of %g parts, which must be named like NAME-00001-of-%05.0f.gguf",
                    c->path, stated, stated);
    for (unsigned part = 2; part <= parts; part++)
        TRY(add_later_part(c, part_path(c, path, part), err));
    return c->absent && !c->tensors.count ? OK : sort_by_name(c, err);
}

void catalog_close(struct catalog *c)
{
    for (const struct shard *shard = c->shards; shard; shard = shard->next)
        if (shard->fd >= 0)
            close(shard->fd);
    free(c->tensors.items);
}

static struct tensor *if_prefixed(const struct catalog *c, size_t i, const char *prefix)
{
    bool found = i < c->tensors.count && starts_with(c->tensors.items[i].name, prefix);
    return found ? &c->tensors.items[i] : NULL;
}

struct tensor *catalog_first(const struct catalog *c, const char *prefix)
{
    size_t low = 0, high = c->tensors.count;

    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(c->tensors.items[middle].name, prefix) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return if_prefixed(c, low, prefix);
}

struct tensor *catalog_next(const struct catalog *c, const char *prefix, struct tensor *tensor)
{
    return if_prefixed(c, (size_t)(tensor - c->tensors.items) + 1, prefix);
}

static struct tensor *find(const struct catalog *c, const char *name)
{
    struct tensor *tensor = catalog_first(c, name);
    return tensor && strcmp(tensor->name, name) == 0 ? tensor : NULL;
}

bool catalog_has(const struct catalog *c, const char *name)
{
    return find(c, name) != NULL;
}

/* Fills in the tensors that the index places in this shard. */
static enum status read_shard(struct catalog *c, struct shard *shard, struct error *err)
{
    struct tensor_list list = {0};
    struct reading r = {c->arena, shard, &list, NULL};
    enum status status = file_parse(shard->path, parse_header, &r, &shard->fd, err);

    for (size_t i = 0; status == OK && i < list.count; i++) {
        struct tensor *listed = find(c, list.items[i].name);
        if (listed && listed->shard == shard)
            *listed = list.items[i];
    }
    free(list.items);
    return status;
}

static enum status missing_shard(const char *path, const char *name, struct error *err)
{
    return fail(err, ERR_NOT_FOUND,
                "%s: this shard is missing, and tensor %s is in no other; download it, or choose "
                "--layers that do without it",
                path, name);
}

enum status catalog_lacks(const struct catalog *c, const char *name, struct error *err)
{
    if (c->absent)
        return missing_shard(c->absent, name, err);
    return fail(err, ERR_INVALID,
                "%s: tensor %s is missing; are the weights complete, and is the config theirs?",
                c->path, name);
}

enum status catalog_use(struct catalog *c, const char *name, const struct tensor **tensor,
                        struct error *err)
{
    struct tensor *t = find(c, name);

    if (!t)
        return catalog_lacks(c, name, err);
    enum status status = t->shard->fd < 0 ? read_shard(c, t->shard, err) : OK;
    if (status != OK)
        return status == ERR_NOT_FOUND ? missing_shard(t->shard->path, name, err) : status;
    if (!t->type_name)
        return fail(err, ERR_INVALID,
                    "%s: tensor %s is missing, though " INDEX_FILE " places it here; download "
                    "both again",
                    t->shard->path, name);
    t->used = true;
    *tensor = t;
    return OK;
}
