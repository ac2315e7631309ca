#include "wire/safetensors.h"

#include <inttypes.h>
#include <string.h>

#include "base/json_cursor.h"

enum {
    MAX_HEADER = 100000000, /* the format's own limit */
    MAX_SKIPPED = 4096,     /* for a skipped value; jansson's tree can be 80 times its text */
};

struct header {
    size_t data, size; /* where the data begins, and where it ends */
    safetensors_visit *visit;
    void *context;
};

/* One tensor's members, as far as they have been read. */
struct header_entry {
    struct safetensor tensor;
    char *dtype_name; /* [MAX_KEY] */
    bool has_shape;
    uint64_t offsets[2];
    size_t offset_count;
};

/* Reads a whole number of at most INT64_MAX. Returns false if there is none at the cursor. */
static bool take_whole(struct json_cursor *cursor, uint64_t *number)
{
    int first = cursor_peek(cursor);

    for (*number = 0; cursor_left(cursor) && *cursor->at >= '0' && *cursor->at <= '9'; cursor->at++)
        if (__builtin_mul_overflow(*number, 10, number) ||
            __builtin_add_overflow(*number, *cursor->at - '0', number))
            return false;
    return first >= '0' && first <= '9' && *number <= INT64_MAX;
}

/* Reads a list of up to most whole numbers, and sets *count. Returns false if it is anything
 * else. */
static bool take_list(struct json_cursor *cursor, uint64_t *numbers, size_t most, size_t *count)
{
    if (!cursor_take(cursor, "["))
        return false;
    for (*count = 0; !cursor_take(cursor, "]"); ++*count)
        if (*count == most || (*count && !cursor_take(cursor, ",")) ||
            !take_whole(cursor, &numbers[*count]))
            return false;
    return true;
}

/* Moves past a member's value. Fails if the value is malformed, or is not a string and is longer
 * than MAX_SKIPPED bytes. */
static enum status skip_member(UNUSED void *context, UNUSED const char *key,
                               struct json_cursor *cursor, struct error *err)
{
    return cursor_skip(cursor, cursor_peek(cursor) == '"' ? MAX_HEADER : MAX_SKIPPED, err);
}

/* Fails with ERR_INVALID, saying which members the named tensor's entry must have. */
static enum status incomplete(const char *name, struct error *err)
{
    return fail(err, ERR_INVALID,
                "tensor %.200s needs a dtype, a shape and two ascending data_offsets", name);
}

/* Reads one member of a tensor's entry: its dtype, shape or data_offsets. Others are skipped. */
static enum status read_member(void *context, const char *key, struct json_cursor *cursor,
                               struct error *err)
{
    struct header_entry *e = context;
    struct safetensor *t = &e->tensor;

    if (strcmp(key, "dtype") == 0)
        return cursor_string(cursor, "a dtype in double quotes", e->dtype_name, err);
    if (strcmp(key, "data_offsets") == 0)
        return take_list(cursor, e->offsets, 2, &e->offset_count) ? OK : incomplete(t->name, err);
    if (strcmp(key, "shape") != 0)
        return skip_member(NULL, key, cursor, err);
    e->has_shape = take_list(cursor, t->shape, SAFETENSORS_MAX_RANK, &t->rank);
    if (!e->has_shape)
        return fail(err, ERR_INVALID,
                    "the shape of tensor %.200s is not a list of at most %d lengths", t->name,
                    SAFETENSORS_MAX_RANK);
    return OK;
}

/* Whether the tensor has exactly as many bytes as its shape and dtype need. */
static bool length_fits_shape(const struct safetensor *t)
{
    size_t bytes = dtypes[t->dtype].bytes;

    for (size_t i = 0; i < t->rank; i++)
        if (__builtin_mul_overflow(bytes, t->shape[i], &bytes))
            return false;
    return bytes == t->bytes;
}

/* Checks that an entry is complete, that its data lies within the file, and that its size fits its
 * shape. Sets the tensor's offset, bytes and dtype. An unknown dtype is accepted as DTYPE_OTHER,
 * whatever its size. */
static enum status place_tensor(const struct header *h, struct header_entry *e, struct error *err)
{
    struct safetensor *t = &e->tensor;
    const uint64_t begin = e->offsets[0], end = e->offsets[1];

    if (!*t->dtype_name || !e->has_shape || e->offset_count != 2 || end < begin)
        return incomplete(t->name, err);
    if (end > h->size - h->data)
        return fail(err, ERR_INVALID,
                    "truncated: tensor %.200s ends at byte %" PRIu64 ", but there are only %zu",
                    t->name, end + h->data, h->size);
    t->offset = h->data + begin;
    t->bytes = end - begin;

    while (t->dtype < DTYPE_OTHER && strcmp(dtypes[t->dtype].name, t->dtype_name) != 0)
        t->dtype++;
    if (t->dtype != DTYPE_OTHER && !length_fits_shape(t))
        return fail(err, ERR_INVALID,
                    "tensor %.200s has %zu bytes, which disagrees with its shape in %s", t->name,
                    t->bytes, t->dtype_name);
    return OK;
}

/* Reads one member of the header, checks its tensor with place_tensor, and passes the tensor to the
 * caller's visit. "__metadata__" is skipped. */
static enum status read_entry(void *context, const char *name, struct json_cursor *cursor,
                              struct error *err)
{
    const struct header *h = context;
    char dtype_name[MAX_KEY];
    struct header_entry entry = {.tensor = {.name = name, .dtype_name = dtype_name},
                                 .dtype_name = dtype_name};

    if (strcmp(name, "__metadata__") == 0)
        return cursor_peek(cursor) == '{' ? cursor_object(cursor, skip_member, NULL, err)
                                          : skip_member(NULL, name, cursor, err);
    *dtype_name = '\0';
    TRY(cursor_object(cursor, read_member, &entry, err));
    TRY(place_tensor(h, &entry, err));
    return h->visit(h->context, &entry.tensor, err);
}

enum status safetensors_parse(const void *bytes, size_t size, safetensors_visit *visit,
                              void *context, struct error *err)
{
    uint64_t header;

    if (size < sizeof header)
        return fail(err, ERR_INVALID, "truncated: %zu bytes are too few for safetensors", size);
    memcpy(&header, bytes, sizeof header);
    if (header > MAX_HEADER)
        return fail(err, ERR_INVALID, "not safetensors: the header would be %" PRIu64 " bytes long",
                    header);
    if (header > size - sizeof header)
        return fail(err, ERR_INVALID,
                    "truncated: the safetensors header takes %" PRIu64
                    " bytes, but there are only %zu",
                    header, size - sizeof header);

    const char *text = (const char *)bytes + sizeof header;
    struct json_cursor cursor = {bytes, text, text + header};
    struct header h = {sizeof header + header, size, visit, context};

    TRY(cursor_object(&cursor, read_entry, &h, err));
    return cursor_end(&cursor, "the header's end", err);
}
