#include "experts/checkpoint/catalog.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "experts/checkpoint/gguf.h"
#include "experts/checkpoint/model_file.h"
#include "experts/checkpoint/safetensors.h"
#include "experts/checkpoint/unfilled.h"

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
    return tensor.type_name ? append(r->list, tensor, err) : no_memory_to_open(err);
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

static enum status check_places(const void *bytes, size_t size, struct tensor *tensors,
                                size_t count, struct error *err)
{
    sort(tensors, count, by_place);
    for (const struct tensor *t = tensors + 1; t < tensors + count; t++)
        if (t->offset < t[-1].offset + t[-1].bytes)
            return fail(err, ERR_INVALID, "tensors %s and %s overlap", t[-1].name, t->name);
    return refuse_unfilled(bytes, size, tensors, count, err);
}

static enum status parse_header(const void *bytes, size_t size, void *context, struct error *err)
{
    struct reading *r = context;
    size_t first = r->list->count;
    enum status status = r->metadata ? gguf_parse(bytes, size, r->metadata, add_gguf_tensor, r, err)
                                     : safetensors_parse(bytes, size, add_safetensor, r, err);
    if (status == OK && r->list->count > first)
        status = check_places(bytes, size, r->list->items + first, r->list->count - first, err);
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

enum status catalog_add_file(struct catalog *c, const char *path, json_t *metadata,
                             struct error *err)
{
    struct reading r = {c->arena, catalog_add_shard(c, path), &c->tensors, metadata};
    return r.shard ? file_parse(path, parse_header, &r, &r.shard->fd, err) : no_memory_to_open(err);
}

enum status catalog_sort(struct catalog *c, struct error *err)
{
    struct tensor *t = c->tensors.items;

    if (!t)
        return fail(err, ERR_INVALID, "%s: it has no tensors", c->path);
    sort(t, c->tensors.count, by_name);
    for (const struct tensor *next = t + 1, *end = t + c->tensors.count; next < end; next++) {
        if (by_name(t, next) != 0)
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
    return shard ? append(&c->tensors, tensor, err) : no_memory_to_open(err);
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

static bool comes_before(const struct catalog *c, size_t i, const char *name)
{
    return i < c->tensors.count && strcmp(c->tensors.items[i].name, name) < 0;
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

static struct tensor *find(struct catalog *c, const char *name)
{
    struct tensor *tensor = catalog_first(c, name);
    return tensor && strcmp(tensor->name, name) == 0 ? tensor : NULL;
}

bool catalog_has(struct catalog *c, const char *name)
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

enum status catalog_lacks(const struct catalog *c, const char *name, struct error *err)
{
    if (c->trouble)
        return fail(err, ERR_INVALID, "%s (tensor %s is in no other part)", c->trouble, name);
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
    if (status == ERR_NOT_FOUND)
        return fail(err, status, "%s: " MISSING_SHARD " (it holds %s)", t->shard->path, name);
    TRY(status);
    if (!t->type_name)
        return fail(err, ERR_INVALID,
                    "%s: tensor %s is missing, though the index places it here; download "
                    "both again",
                    t->shard->path, name);
    t->used = true;
    *tensor = t;
    return OK;
}
