#include "experts/checkpoint/gguf.h"

#include <inttypes.h>
#include <string.h>

#include "base/half.h"

enum { MAX_STRING = 256, MAX_KEYS = 65536, MAX_NESTING = 8, DEFAULT_ALIGNMENT = 32 };

/* Arrays of numbers are kept, because they may hold a setting for each layer. These limit the
 * length of one array, and of all arrays together. */
enum { MAX_ARRAY = 1024, MAX_NUMBERS_IN_ARRAYS = 65536 };

enum value_type {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    BOOL,
    STRING,
    ARRAY,
    U64,
    I64,
    F64,
    VALUE_TYPES
};

static const unsigned value_bytes[VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

/* A position in the header. After a fault every read gives zeros, so callers check only once. */
struct cursor {
    const char *bytes;
    size_t at, size;
    const char *fault;
    size_t numbers_kept; /* in all arrays so far */
};

/* Records what is wrong with the header, unless an earlier fault is recorded. */
static void set_fault(struct cursor *c, const char *fault)
{
    if (!c->fault)
        c->fault = fault;
}

/* Moves the cursor past count items of size bytes, and returns where they begin. If the file ends
 * first, that is a fault. NULL after any fault. */
static const char *take(struct cursor *c, uint64_t count, size_t size)
{
    if (count > (c->size - c->at) / size)
        set_fault(c, "truncated: the file ends inside its GGUF header");
    if (c->fault)
        return NULL;
    c->at += count * size;
    return c->bytes + (c->at - count * size);
}

/* Reads a little-endian unsigned integer of size bytes. 0 after any fault. */
static uint64_t take_uint(struct cursor *c, size_t size)
{
    const char *bytes = take(c, size, 1);
    uint64_t value = 0;

    if (bytes)
        memcpy(&value, bytes, size);
    return value;
}

/* Reads a string, which is a 64-bit length and that many bytes. text gets at most 255 of them. */
static void take_string(struct cursor *c, char text[MAX_STRING])
{
    uint64_t length = take_uint(c, 8);
    const char *bytes = take(c, length, 1);

    length = bytes ? min_size(length, MAX_STRING - 1) : 0;
    if (bytes)
        memcpy(text, bytes, length);
    text[length] = '\0';
}

/* Reads the 32-bit type of a metadata value. An unknown type is a fault. */
static enum value_type take_type(struct cursor *c)
{
    uint64_t type = take_uint(c, 4);

    if (type < VALUE_TYPES)
        return (enum value_type)type;
    set_fault(c, "the GGUF header has a value of no known type");
    return U8;
}

/* Moves the cursor past an array: its items' type, their count and the items. depth is the number
 * of arrays around this one. Nesting deeper than MAX_NESTING is a fault. */
static void skip_array(struct cursor *c, unsigned depth)
{
    enum value_type type = take_type(c);
    uint64_t count = take_uint(c, 8);

    if (depth == MAX_NESTING)
        set_fault(c, "the GGUF header nests its arrays too deeply");
    if (value_bytes[type]) {
        take(c, count, value_bytes[type]);
        return;
    }
    for (; count && !c->fault; count--) {
        if (type == ARRAY)
            skip_array(c, depth + 1);
        else
            take(c, take_uint(c, 8), 1);
    }
}

/* The number that the low bytes of bits stand for in this type. */
static double to_number(enum value_type type, uint64_t bits)
{
    double wide;

    switch (type) {
    case I8:
        return (int8_t)bits;
    case I16:
        return (int16_t)bits;
    case I32:
        return (int32_t)bits;
    case I64:
        return (double)(int64_t)bits;
    case F32:
        return f32_from_bits((uint32_t)bits);
    case F64:
        memcpy(&wide, &bits, sizeof wide);
        return wide;
    default:
        return (double)bits;
    }
}

/* Reads a string, boolean or number as JSON. NULL if JSON cannot hold the value. */
static json_t *take_scalar(struct cursor *c, enum value_type type)
{
    char text[MAX_STRING];

    if (type == STRING) {
        take_string(c, text);
        return json_string(text);
    }
    uint64_t bits = take_uint(c, value_bytes[type]);
    return type == BOOL ? json_boolean(bits) : json_real(to_number(type, bits));
}

/* Reads an array of finite numbers or booleans as JSON. NULL if it holds anything else, or would
 * pass the limit on one array or on all arrays together. Either way, the cursor moves past the
 * array. */
static json_t *take_array(struct cursor *c)
{
    struct cursor items = *c;
    enum value_type type = take_type(&items);
    uint64_t count = take_uint(&items, 8);

    skip_array(c, 0);
    if (c->fault || !value_bytes[type] || count > MAX_ARRAY ||
        c->numbers_kept + count > MAX_NUMBERS_IN_ARRAYS)
        return NULL;
    c->numbers_kept += count;

    json_t *array = json_array();
    for (; count; count--) {
        if (json_array_append_new(array, take_scalar(&items, type)) != 0) {
            json_decref(array);
            return NULL;
        }
    }
    return array;
}

/* Reads a metadata value with its type. A value that is not kept, or that JSON cannot hold, becomes
 * {}, so that a setting with such a value is refused and not taken as absent. */
static json_t *take_value(struct cursor *c)
{
    enum value_type type = take_type(c);
    json_t *value = type == ARRAY ? take_array(c) : take_scalar(c, type);

    return value ? value : json_object();
}

/* Reads count pairs of key and value into the object metadata. More than MAX_KEYS pairs, or a key
 * that is not UTF-8, is a fault. */
static void take_metadata(struct cursor *c, uint64_t count, json_t *metadata)
{
    char key[MAX_STRING];

    if (count > MAX_KEYS)
        set_fault(c, "the GGUF header claims more keys than any model has");
    for (; count && !c->fault; count--) {
        take_string(c, key);
        json_t *value = take_value(c);
        if (value && json_object_set_new(metadata, key, value) != 0)
            set_fault(c, "the GGUF header has a key that is not UTF-8");
    }
}

/* Reads one tensor's record, and puts its name in name. The shape is reversed, so that the
 * outermost axis is first, and a type that moed does not read gets STORAGE_COUNT. The offset still
 * counts from the start of the data section, and bytes is not set: place_tensor does both. */
static struct gguf_tensor take_tensor(struct cursor *c, char name[MAX_STRING])
{
    struct gguf_tensor t = {.name = name, .type_name = "an unknown type", .storage = STORAGE_COUNT};

    take_string(c, name);
    t.rank = take_uint(c, 4);
    if (t.rank > GGUF_MAX_RANK)
        set_fault(c, "the GGUF header has a tensor of more than four dimensions");
    for (size_t i = 0; i < t.rank && !c->fault; i++)
        t.shape[t.rank - 1 - i] = take_uint(c, 8);

    uint64_t type = take_uint(c, 4);
    if (type < GGUF_TYPES && storage_types[type].name) {
        t.type_name = storage_types[type].name;
        t.storage = storage_types[type].block_bytes ? (enum storage)type : STORAGE_COUNT;
    }
    t.offset = take_uint(c, 8);
    return t;
}

/* Makes a tensor's offset count from the file's start, and computes its length if moed reads its
 * type. data is the offset of the data section. Fails unless the tensor's rows are whole
 * quantization blocks, and it lies within the file's size bytes. */
static enum status place_tensor(struct gguf_tensor *t, size_t data, size_t size, struct error *err)
{
    bool overflow = __builtin_add_overflow(t->offset, data, &t->offset);

    if (t->storage != STORAGE_COUNT) {
        const struct storage_type *type = &storage_types[t->storage];
        uint64_t cols = t->rank ? t->shape[t->rank - 1] : 1;
        if (cols % type->block_values)
            return fail(err, ERR_INVALID,
                        "tensor %s has rows of %" PRIu64 " values, but %s comes in blocks of %u",
                        t->name, cols, t->type_name, type->block_values);
        overflow |= __builtin_mul_overflow(cols / type->block_values, type->block_bytes, &t->bytes);
        for (size_t i = 0; i + 1 < t->rank; i++)
            overflow |= __builtin_mul_overflow(t->bytes, t->shape[i], &t->bytes);
    }
    if (overflow)
        return fail(err, ERR_INVALID, "tensor %s has an impossible shape or offset", t->name);
    if (t->offset > size || t->bytes > size - t->offset)
        return fail(err, ERR_INVALID,
                    "truncated: tensor %s needs %zu bytes at offset %zu, but the file has %zu",
                    t->name, t->bytes, t->offset, size);
    return OK;
}

/* Reads the magic and the version, and fails unless they are a GGUF's of version 2 or 3. */
static enum status take_version(struct cursor *c, struct error *err)
{
    const char *magic = take(c, 4, 1);
    if (!magic || memcmp(magic, "GGUF", 4) != 0)
        return fail(err, ERR_INVALID, "not a GGUF file");

    uint64_t version = take_uint(c, 4);
    if (!c->fault && version != 2 && version != 3)
        return fail(err, ERR_INVALID,
                    "it is GGUF version %" PRIu64 "; moed reads versions 2 and 3, little-endian",
                    version);
    return OK;
}

enum status gguf_parse(const void *bytes, size_t size, json_t *metadata, gguf_visit *visit,
                       void *context, struct error *err)
{
    struct cursor c = {.bytes = bytes, .size = size};
    char name[MAX_STRING];

    TRY(take_version(&c, err));
    uint64_t tensors = take_uint(&c, 8);
    take_metadata(&c, take_uint(&c, 8), metadata);

    struct cursor records = c; /* read twice, since the data's offset depends on their end */
    for (uint64_t i = 0; i < tensors && !c.fault; i++)
        take_tensor(&c, name);
    if (c.fault)
        return fail(err, ERR_INVALID, "%s", c.fault);

    const json_t *stated = json_object_get(metadata, "general.alignment");
    double alignment = stated ? json_number_value(stated) : DEFAULT_ALIGNMENT;
    if (alignment < 1 || alignment > UINT32_MAX)
        return fail(err, ERR_INVALID, "general.alignment is %g", alignment);

    for (uint64_t i = 0; i < tensors; i++) {
        struct gguf_tensor tensor = take_tensor(&records, name);
        TRY(place_tensor(&tensor, round_up(c.at, (size_t)alignment), size, err));
        TRY(visit(context, &tensor, err));
    }
    return OK;
}
