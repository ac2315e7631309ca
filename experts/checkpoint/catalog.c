#include "experts/checkpoint/catalog.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "experts/checkpoint/gguf.h"
#include "experts/checkpoint/wrappers.h"
#include "wire/safetensors.h"

/* One file's header, on its way into a list. */
struct reading {
    struct arena *arena;
    struct shard *shard;
    struct tensor_list *list;
    json_t *metadata; /* NULL for safetensors */
};

static enum status append(struct arena *arena, struct tensor_list *list, struct tensor tensor,
                          struct error *err)
{
    tensor.key = tensor.name ? unwrap_name(arena, tensor.name) : NULL;
    if (!tensor.key)
        return no_memory_to_open(err);
    if (list->count == list->capacity) {
        size_t capacity = max_size(64, 2 * list->capacity);
        struct tensor *items = reallocarray(list->items, capacity, sizeof *items);
        if (!items)
            return no_memory_to_open(err);
        list->items = items;
        list->capacity = capacity;
    }
    list->items[list->count++] = tensor;
    return OK;
}

/* Keeps a tensor whose name lasts only as long as its visit. */
static enum status add_tensor(const struct reading *r, struct tensor tensor, const uint64_t *shape,
                              struct error *err)
{
    tensor.name = arena_copy(r->arena, tensor.name);
    tensor.shard = r->shard;
    for (size_t i = 0; i < MAX_TENSOR_RANK; i++)
        tensor.shape[i] = shape[i];
    return tensor.type_name ? append(r->arena, r->list, tensor, err) : no_memory_to_open(err);
}

static enum status add_safetensor(void *context, const struct safetensor *t, struct error *err)
{
    const struct reading *r = context;
    bool known = t->dtype != DTYPE_OTHER;
    struct tensor tensor = {
        .name = t->name,
        .type_name = known ? dtypes[t->dtype].name : arena_copy(r->arena, t->dtype_name),
        .storage = known ? storage_named(t->dtype_name) : STORAGE_COUNT,
        .rank = t->rank,
        .offset = t->offset,
        .bytes = t->bytes,
    };
    return add_tensor(r, tensor, t->shape, err);
}

static enum status add_gguf_tensor(void *context, const struct gguf_tensor *t, struct error *err)
{
    struct tensor tensor = {
        .name = t->name,
        .type_name = t->type_name,
        .storage = t->storage,
        .rank = t->rank,
        .offset = t->offset,
        .bytes = t->bytes,
    };
    return add_tensor(context, tensor, t->shape, err);
}

static int by_key(const void *left, const void *right)
{
    const struct tensor *a = left, *b = right;
    int order = strcmp(a->key, b->key);
    return order ? order : strcmp(a->name, b->name);
}

static int by_place(const void *left, const void *right)
{
    const struct tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

/* Most lists come in order. */
static void sort(struct tensor *tensors, size_t count, int (*compare)(const void *, const void *))
{
    for (size_t i = 1; i < count; i++) {
        if (compare(&tensors[i - 1], &tensors[i]) > 0) {
            qsort(tensors, count, sizeof *tensors, compare);
            return;
        }
    }
}

static enum status check_places(struct tensor *tensors, size_t count, struct error *err)
{
    sort(tensors, count, by_place);
    for (const struct tensor *t = tensors + 1; t < tensors + count; t++)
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
    if (status == OK && r->list->count > first)
        status = check_places(r->list->items + first, r->list->count - first, err);
    if (status == ERR_INVALID)
        return fail(err, status, "%s; download the file again", err->message);
    return status;
}

struct shard *catalog_add_shard(struct catalog *c, const char *path)
{
    struct shard *shard = path ? arena_alloc(c->arena, 1, sizeof *shard) : NULL;

    if (shard) {
        *shard = (struct shard){.path = path, .file = basename(path), .fd = -1, .next = c->shards};
        c->shards = shard;
    }
    return shard;
}

static enum status parse_shard(struct shard *shard, file_parser *parse, void *context,
                               struct error *err)
{
    if (!shard)
        return no_memory_to_open(err);
    TRY(file_parse(shard->path, parse, context, &shard->seen, err));
    shard->is_read = true;
    return OK;
}

enum status catalog_parse(struct catalog *c, const char *path, file_parser *parse, void *context,
                          struct error *err)
{
    return parse_shard(catalog_add_shard(c, path), parse, context, err);
}

enum status catalog_add_file(struct catalog *c, const char *path, json_t *metadata,
                             struct error *err)
{
    struct reading r = {c->arena, catalog_add_shard(c, path), &c->tensors, metadata};
    return parse_shard(r.shard, parse_header, &r, err);
}

enum status catalog_sort(struct catalog *c, struct error *err)
{
    struct tensor *t = c->tensors.items;

    if (!t)
        return fail(err, ERR_INVALID, "%s: it has no tensors", c->path);
    sort(t, c->tensors.count, by_key);
    for (const struct tensor *next = t + 1, *end = t + c->tensors.count; next < end; next++) {
        if (by_key(t, next) != 0)
            *++t = *next;
        else if (t->type_name || t->shard != next->shard) /* an index may repeat itself */
            return fail(err, ERR_INVALID, "%s: tensor %s is also in %s; keep only one copy",
                        next->shard->path, next->name, t->shard->path);
    }
    c->tensors.count = (size_t)(t + 1 - c->tensors.items);
    return OK;
}

enum status catalog_promise(struct catalog *c, struct shard *shard, const char *name,
                            struct error *err)
{
    struct tensor tensor = {.name = arena_copy(c->arena, name), .shard = shard};
    return shard ? append(c->arena, &c->tensors, tensor, err) : no_memory_to_open(err);
}

void catalog_close(struct catalog *c)
{
    for (const struct shard *shard = c->shards; shard; shard = shard->next)
        if (shard->fd >= 0)
            close(shard->fd);
    free(c->tensors.items);
}

enum status catalog_check_unchanged(const struct catalog *c, struct error *err)
{
    for (const struct shard *shard = c->shards; shard; shard = shard->next)
        if (shard->is_read)
            TRY(file_check_unchanged(shard->path, &shard->seen, err));
    return OK;
}

size_t catalog_open_files(const struct catalog *c)
{
    size_t count = 0;

    for (const struct shard *shard = c->shards; shard; shard = shard->next)
        count += shard->fd >= 0;
    return count;
}

static struct tensor *if_prefixed(const struct catalog *c, size_t i, const char *prefix)
{
    bool found = i < c->tensors.count && starts_with(c->tensors.items[i].key, prefix);
    return found ? &c->tensors.items[i] : NULL;
}

static bool comes_before(const struct catalog *c, size_t i, const char *key)
{
    return i < c->tensors.count && strcmp(c->tensors.items[i].key, key) < 0;
}

struct tensor *catalog_first(struct catalog *c, const char *prefix)
{
    size_t low = c->finger, high = low;

    for (size_t stride = 1; comes_before(c, high, prefix); stride *= 2) {
        low = high + 1;
        high = min_size(high + stride, c->tensors.count);
    }
    for (size_t stride = 1; low > 0 && !comes_before(c, low - 1, prefix); stride *= 2) {
        high = low - 1;
        low -= min_size(stride, low);
    }
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (comes_before(c, middle, prefix))
            low = middle + 1;
        else
            high = middle;
    }
    c->finger = low;
    return if_prefixed(c, low, prefix);
}

struct tensor *catalog_next(const struct catalog *c, const char *prefix, struct tensor *tensor)
{
    return if_prefixed(c, (size_t)(tensor - c->tensors.items) + 1, prefix);
}

static struct tensor *if_keyed(struct tensor *tensor, const char *key)
{
    return tensor && strcmp(tensor->key, key) == 0 ? tensor : NULL;
}

static struct tensor *find(struct catalog *c, const char *key)
{
    return if_keyed(catalog_first(c, key), key);
}

bool catalog_has(struct catalog *c, const char *key)
{
    return find(c, key) != NULL;
}

/* Fills in the tensors that the index places in this shard. */
static enum status read_shard(struct catalog *c, struct shard *shard, struct error *err)
{
    struct tensor_list list = {0};
    struct reading r = {c->arena, shard, &list, NULL};
    enum status status = parse_shard(shard, parse_header, &r, err);

    for (size_t i = 0; status == OK && i < list.count; i++) {
        struct tensor *listed = find(c, list.items[i].key);
        if (listed && listed->shard == shard && by_key(listed, &list.items[i]) == 0)
            *listed = list.items[i];
    }
    free(list.items);
    return status;
}

enum status catalog_lacks(struct catalog *c, const char *key, struct error *err)
{
    /* The message spells the name as the file would, with the wrappers that begin a neighbour's. */
    char first_word[32];
    snprintf(first_word, sizeof first_word, "%.*s.", (int)strcspn(key, "."), key);
    const struct tensor *neighbour = catalog_first(c, first_word);
    const char *name = neighbour ? neighbour->name : first_word, *word = strstr(name, first_word);
    int wrappers = word ? (int)(word - name) : 0;

    if (c->trouble)
        return fail(err, ERR_INVALID, "%s (tensor %s is in no other part)", c->trouble, key);
    return fail(err, ERR_INVALID,
                "%s: tensor %.*s%s is missing; are the weights complete, and is the config theirs?",
                c->path, wrappers, name, key);
}

/* Reads the header of the shard in which the index places a tensor. */
static enum status redeem_promise(struct catalog *c, const struct tensor *t, struct error *err)
{
    enum status status = t->shard->is_read ? OK : read_shard(c, t->shard, err);

    if (status == ERR_NOT_FOUND && c->unindexed)
        return fail(
            err, ERR_INVALID,
            "%s: this index is stale: it names %s, which is not here, and omits the "
            "complete set of shards that begins with %s; remove the index to serve that set",
            c->path, t->shard->file, c->unindexed);
    if (status == ERR_NOT_FOUND)
        return fail(err, status, "%s: " MISSING_SHARD " (it holds %s)", t->shard->path, t->name);
    if (status == OK && !t->type_name)
        return fail(err, ERR_INVALID,
                    "%s: tensor %s is missing, though the index places it here; download both "
                    "again, or remove the index if it is left from an earlier sharding",
                    t->shard->path, t->name);
    return status;
}

enum status catalog_use(struct catalog *c, const char *key, const struct tensor **tensor,
                        struct error *err)
{
    struct tensor *t = find(c, key);

    if (!t)
        return catalog_lacks(c, key, err);
    const struct tensor *twin = if_keyed(catalog_next(c, key, t), key);
    if (twin)
        return fail(err, ERR_INVALID,
                    "%s: tensors %s and %s are the same weight of two models, or of two copies of "
                    "one; keep only the one to serve",
                    c->path, t->name, twin->name);
    if (!t->type_name)
        TRY(redeem_promise(c, t, err));
    if (t->shard->fd < 0) {
        TRY(file_open(t->shard->path, &t->shard->fd, err));
        TRY(file_check_unchanged(t->shard->path, &t->shard->seen, err));
    }
    t->used = true;
    *tensor = t;
    return OK;
}

void catalog_forget_uses(struct catalog *c)
{
    for (size_t i = 0; i < c->tensors.count; i++)
        c->tensors.items[i].used = false;
}
