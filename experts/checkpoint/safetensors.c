#include "experts/checkpoint/safetensors.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdbool.h>
#include <string.h>

enum {
    MAX_HEADER = 100000000, /* the format's own limit */
    MAX_ENTRY = 4096,       /* of JSON for one tensor: jansson's trees are up to 80 times that */
};

const struct dtype_info dtypes[DTYPE_OTHER] = {
    [DTYPE_F64] = {"F64", 8},   [DTYPE_F32] = {"F32", 4},         [DTYPE_F16] = {"F16", 2},
    [DTYPE_BF16] = {"BF16", 2}, [DTYPE_F8_E4M3] = {"F8_E4M3", 1}, [DTYPE_F8_E8M0] = {"F8_E8M0", 1},
    [DTYPE_I64] = {"I64", 8},   [DTYPE_I32] = {"I32", 4},         [DTYPE_I8] = {"I8", 1},
    [DTYPE_U8] = {"U8", 1},
};

struct parser {
    const char *bytes;
    size_t at, data, size; /* the header ends where the data begins */
    safetensors_visit *visit;
    void *context;
    struct error *err;
};

/* Parses the value of the member called key. */
typedef enum status member_parser(struct parser *p, const char *key);

/* The next byte that is not white space, or 0 at the header's end. */
static char peek(struct parser *p)
{
    for (; p->at < p->data; p->at++) {
        char c = p->bytes[p->at];
        if (c != ' ' && c != '\t' && c != '\r' && c != '\n')
            return c;
    }
    return '\0';
}

static bool take(struct parser *p, char c)
{
    if (peek(p) != c)
        return false;
    p->at++;
    return true;
}

static enum status expected(const struct parser *p, const char *what)
{
    return fail(p->err, ERR_INVALID, "the safetensors header is malformed: expected %s at byte %zu",
                what, p->at);
}

/* One JSON value of at most limit bytes, or NULL. */
static json_t *take_value(struct parser *p, size_t limit)
{
    json_error_t error;
    json_t *value = json_loadb(p->bytes + p->at, min_size(limit, p->data - p->at),
                               JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &error);
    if (value)
        p->at += (size_t)error.position;
    return value;
}

static json_t *take_string(struct parser *p)
{
    return peek(p) == '"' ? take_value(p, MAX_HEADER) : NULL;
}

static enum status parse_object(struct parser *p, member_parser *parse_member)
{
    if (!take(p, '{'))
        return expected(p, "an object");
    if (take(p, '}'))
        return OK;
    do {
        json_t *key = take_string(p);
        if (!key)
            return expected(p, "a name");
        enum status status =
            take(p, ':') ? parse_member(p, json_string_value(key)) : expected(p, "a colon");
        json_decref(key);
        TRY(status);
    } while (take(p, ','));
    return take(p, '}') ? OK : expected(p, "a comma or a closing brace");
}

static enum status skip_metadatum(struct parser *p, const char *key)
{
    (void)key;
    json_t *value = peek(p) == '"' ? take_string(p) : take_value(p, MAX_ENTRY);
    if (!value)
        return expected(p, "a string");
    json_decref(value);
    return OK;
}

static bool read_shape(const json_t *shape, struct safetensor *t)
{
    t->rank = json_array_size(shape);
    if (!json_is_array(shape) || t->rank > SAFETENSORS_MAX_RANK)
        return false;
    for (size_t i = 0; i < t->rank; i++) {
        const json_t *length = json_array_get(shape, i);
        if (!json_is_integer(length) || json_integer_value(length) < 0)
            return false;
        t->shape[i] = (uint64_t)json_integer_value(length);
    }
    return true;
}

static bool length_fits_shape(const struct safetensor *t)
{
    size_t bytes = dtypes[t->dtype].bytes;

    for (size_t i = 0; i < t->rank; i++)
        if (__builtin_mul_overflow(bytes, t->shape[i], &bytes))
            return false;
    return bytes == t->bytes;
}

static enum status visit_entry(struct parser *p, const char *name, json_t *entry)
{
    struct safetensor t = {.name = name};
    json_int_t begin, end;
    json_t *shape;

    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &t.dtype_name, "shape", &shape,
                    "data_offsets", &begin, &end) != 0 ||
        begin < 0 || end < begin)
        return fail(p->err, ERR_INVALID,
                    "tensor %.200s needs a dtype, a shape and two ascending data_offsets", name);
    if (!read_shape(shape, &t))
        return fail(p->err, ERR_INVALID,
                    "the shape of tensor %.200s is not a list of at most %d lengths", name,
                    SAFETENSORS_MAX_RANK);
    if ((uint64_t)end > p->size - p->data)
        return fail(p->err, ERR_INVALID,
                    "truncated: tensor %.200s ends at byte %" PRIu64 ", but there are only %zu",
                    name, (uint64_t)end + p->data, p->size);
    t.offset = p->data + (size_t)begin;
    t.bytes = (size_t)(end - begin);

    while (t.dtype < DTYPE_OTHER && strcmp(dtypes[t.dtype].name, t.dtype_name) != 0)
        t.dtype++;
    if (t.dtype != DTYPE_OTHER && !length_fits_shape(&t))
        return fail(p->err, ERR_INVALID,
                    "tensor %.200s has %zu bytes, which disagrees with its shape in %s", name,
                    t.bytes, t.dtype_name);
    return p->visit(p->context, &t, p->err);
}

static enum status parse_entry(struct parser *p, const char *name)
{
    if (strcmp(name, "__metadata__") == 0)
        return peek(p) == '{' ? parse_object(p, skip_metadatum) : skip_metadatum(p, name);

    json_t *entry = peek(p) == '{' ? take_value(p, MAX_ENTRY) : NULL;
    if (!entry)
        return expected(p, "a tensor's dtype, shape and data_offsets");
    enum status status = visit_entry(p, name, entry);
    json_decref(entry);
    return status;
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

    struct parser p = {bytes, sizeof header, sizeof header + header, size, visit, context, err};
    TRY(parse_object(&p, parse_entry));
    return !peek(&p) && p.at == p.data ? OK : expected(&p, "the header's end");
}
