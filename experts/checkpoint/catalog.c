#include "experts/checkpoint/catalog.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "experts/checkpoint/gguf.h"
#include "experts/checkpoint/wrappers.h"
#include "wire/safetensors.h"

/* Where the tensors go while one file's header is parsed. */
struct reading {
    struct arena *arena;
    struct catalog_file *file;
    struct tensor_list *list;
    json_t *metadata; /* NULL for safetensors */
};

/* Gives the tensor its key, and adds it to the list. A NULL name means that memory ran out. */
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

/* Adds a tensor that a header's parser has visited to r's list, with this shape and r's file. Its
 * name is copied, as the parser reuses it. A NULL type_name means that memory ran out. */
static enum status add_tensor(const struct reading *r, struct tensor tensor, const uint64_t *shape,
                              struct error *err)
{
    tensor.name = arena_copy(r->arena, tensor.name);
    tensor.file = r->file;
    for (size_t i = 0; i < MAX_TENSOR_RANK; i++)
        tensor.shape[i] = shape[i];
    return tensor.type_name ? append(r->arena, r->list, tensor, err) : no_memory_to_open(err);
}

/* A visitor for safetensors_parse that adds the tensor to a struct reading. An unknown type is no
 * error yet: it gets STORAGE_COUNT, as does F8_E4M3, which cannot be decoded without its scales. */
static enum status add_safetensor(void *context, const struct safetensor *t, struct error *err)
{
    const struct reading *r = context;
    bool known = t->dtype != DTYPE_OTHER;
    struct tensor tensor = {
        .name = t->name,
        .type_name = known ? dtypes[t->dtype].name : arena_copy(r->arena, t->dtype_name),
        .storage =
            known && t->dtype != DTYPE_F8_E4M3 ? storage_named(t->dtype_name) : STORAGE_COUNT,
        .rank = t->rank,
        .offset = t->offset,
        .bytes = t->bytes,
    };
    return add_tensor(r, tensor, t->shape, err);
}

/* A gguf_visit that adds the tensor to a struct reading. */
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

/* Orders tensors by key, and then by full name. */
static int by_key(const void *left, const void *right)
{
    const struct tensor *a = left, *b = right;
    int order = strcmp(a->key, b->key);
    return order ? order : strcmp(a->name, b->name);
}

/* Orders tensors by their offset in the file, and then by length. */
static int by_place(const void *left, const void *right)
{
    const struct tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

/* qsort, but skipped if the tensors are in order already, as they are in most files. */
static void sort(struct tensor *tensors, size_t count, int (*compare)(const void *, const void *))
{
    for (size_t i = 1; i < count; i++) {
        if (compare(&tensors[i - 1], &tensors[i]) > 0) {
            qsort(tensors, count, sizeof *tensors, compare);
            return;
        }
    }
}

/* Fails if two tensors of one file share bytes. It leaves them sorted by offset. */
static enum status check_places(struct tensor *tensors, size_t count, struct error *err)
{
    sort(tensors, count, by_place);
    for (const struct tensor *t = tensors + 1; t < tensors + count; t++)
        if (t->offset < t[-1].offset + t[-1].bytes)
            return fail(err, ERR_INVALID, "tensors %s and %s overlap", t[-1].name, t->name);
    return OK;
}

/* A file_parser that adds the tensors of a GGUF or safetensors file to a struct reading. Fails if
 * two of them overlap. The message for a damaged file ends with advice to download it again. */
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

struct catalog_file *catalog_add_unread_file(struct catalog *c, const char *path)
{
    struct catalog_file *file = path ? arena_alloc(c->arena, 1, sizeof *file) : NULL;

    if (file) {
        *file = (struct catalog_file){
            .path = path, .base_name = basename(path), .fd = -1, .next = c->files};
        c->files = file;
    }
    return file;
}

/* Passes a file's bytes to parse. On success, marks the file as read and records its size and
 * times. A NULL file means that memory ran out. */
static enum status parse_file(struct catalog_file *file, file_parser *parse, void *context,
                              struct error *err)
{
    if (!file)
        return no_memory_to_open(err);
    TRY(file_parse(file->path, parse, context, &file->seen, err));
    file->is_read = true;
    return OK;
}

enum status catalog_parse(struct catalog *c, const char *path, file_parser *parse, void *context,
                          struct error *err)
{
    return parse_file(catalog_add_unread_file(c, path), parse, context, err);
}

enum status catalog_add_file(struct catalog *c, const char *path, json_t *metadata,
                             struct error *err)
{
    struct reading r = {c->arena, catalog_add_unread_file(c, path), &c->tensors, metadata};
    return parse_file(r.file, parse_header, &r, err);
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
        else if (t->type_name || t->file != next->file) /* an index may list a tensor twice */
            return fail(err, ERR_INVALID, "%s: tensor %s is also in %s; keep only one copy",
                        next->file->path, next->name, t->file->path);
    }
    c->tensors.count = (size_t)(t + 1 - c->tensors.items);
    return OK;
}

enum status catalog_add_indexed_tensor(struct catalog *c, struct catalog_file *file,
                                       const char *name, struct error *err)
{
    struct tensor tensor = {.name = arena_copy(c->arena, name), .file = file};
    return file ? append(c->arena, &c->tensors, tensor, err) : no_memory_to_open(err);
}

void catalog_close(struct catalog *c)
{
    for (const struct catalog_file *file = c->files; file; file = file->next)
        if (file->fd >= 0)
            close(file->fd);
    free(c->tensors.items);
}

enum status catalog_check_unchanged(const struct catalog *c, struct error *err)
{
    for (const struct catalog_file *file = c->files; file; file = file->next)
        if (file->is_read)
            TRY(file_check_unchanged(file->path, &file->seen, err));
    return OK;
}

size_t catalog_open_files(const struct catalog *c)
{
    size_t count = 0;

    for (const struct catalog_file *file = c->files; file; file = file->next)
        count += file->fd >= 0;
    return count;
}

/* Tensor i, if there is one and its key starts with prefix; otherwise NULL. */
static struct tensor *if_prefixed(const struct catalog *c, size_t i, const char *prefix)
{
    bool found = i < c->tensors.count && starts_with(c->tensors.items[i].key, prefix);
    return found ? &c->tensors.items[i] : NULL;
}

/* Whether there is a tensor i, and its key sorts before this key. */
static bool comes_before(const struct catalog *c, size_t i, const char *key)
{
    return i < c->tensors.count && strcmp(c->tensors.items[i].key, key) < 0;
}

/* A galloping search: it widens a range around the last result in doubling strides, and then
 * bisects that range. */
struct tensor *catalog_first(struct catalog *c, const char *prefix)
{
    size_t low = c->last_found, high = low;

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
    c->last_found = low;
    return if_prefixed(c, low, prefix);
}

struct tensor *catalog_next(const struct catalog *c, const char *prefix, struct tensor *tensor)
{
    return if_prefixed(c, (size_t)(tensor - c->tensors.items) + 1, prefix);
}

/* The tensor, if it has exactly this key; otherwise NULL. tensor may be NULL. */
static struct tensor *if_keyed(struct tensor *tensor, const char *key)
{
    return tensor && strcmp(tensor->key, key) == 0 ? tensor : NULL;
}

/* The first tensor that has exactly this key, or NULL. */
static struct tensor *find(struct catalog *c, const char *key)
{
    return if_keyed(catalog_first(c, key), key);
}

bool catalog_has(struct catalog *c, const char *key)
{
    return find(c, key) != NULL;
}

/* Reads a file's header, and fills in the type, shape and offset of the tensors that the index
 * places in that file. */
static enum status read_indexed_file(struct catalog *c, struct catalog_file *file,
                                     struct error *err)
{
    struct tensor_list list = {0};
    struct reading r = {c->arena, file, &list, NULL};
    enum status status = parse_file(file, parse_header, &r, err);

    for (size_t i = 0; status == OK && i < list.count; i++) {
        struct tensor *listed = find(c, list.items[i].key);
        if (listed && listed->file == file && by_key(listed, &list.items[i]) == 0)
            *listed = list.items[i];
    }
    free(list.items);
    return status;
}

enum status catalog_lacks(struct catalog *c, const char *key, struct error *err)
{
    /* The message should spell the name as the file would. So it borrows the wrapper words, such as
     * "model.", from a tensor whose key has the same first word. */
    char first_word[32];
    snprintf(first_word, sizeof first_word, "%.*s.", (int)strcspn(key, "."), key);
    const struct tensor *neighbour = catalog_first(c, first_word);
    const char *name = neighbour ? neighbour->name : first_word, *word = strstr(name, first_word);
    int wrappers = word ? (int)(word - name) : 0;

    if (c->part_error)
        return fail(err, ERR_INVALID, "%s (tensor %s is in no other part)", c->part_error, key);
    return fail(err, ERR_INVALID,
                "%s: tensor %.*s%s is missing; are the weights complete, and is the config theirs?",
                c->path, wrappers, name, key);
}

/* Fills in a tensor that only the index has named, by reading its file's header. If the file or the
 * tensor is absent, the message tells a stale index from a missing download. */
static enum status complete_indexed_tensor(struct catalog *c, const struct tensor *t,
                                           struct error *err)
{
    enum status status = t->file->is_read ? OK : read_indexed_file(c, t->file, err);

    if (status == ERR_NOT_FOUND && c->unindexed)
        return fail(err, ERR_INVALID,
                    "%s: this index is stale: it names %s, which is not here, and omits the "
                    "complete set of files that begins with %s; remove the index to serve that set",
                    c->path, t->file->base_name, c->unindexed);
    if (status == ERR_NOT_FOUND)
        return fail(err, status, "%s: " MISSING_FILE " (it holds %s)", t->file->path, t->name);
    if (status == OK && !t->type_name)
        return fail(err, ERR_INVALID,
                    "%s: tensor %s is missing, though the index places it here; download both "
                    "again, or remove the index if it is left from an earlier save",
                    t->file->path, t->name);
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
        TRY(complete_indexed_tensor(c, t, err));
    if (t->file->fd < 0) {
        TRY(file_open(t->file->path, &t->file->fd, err));
        TRY(file_check_unchanged(t->file->path, &t->file->seen, err));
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
