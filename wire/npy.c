#include "wire/npy.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "wire/writer.h"

enum {
    VERSION_AT = sizeof NPY_MAGIC - 1,
    LENGTH_AT = VERSION_AT + 2,
    MAX_HEADER = 4096,
    ALIGNMENT = 64,
};

/* Points to where key's value begins in the text of a Python dictionary, or to "" if key is absent.
 * The rest of the dictionary follows the value. */
static const char *value_of(const char *dictionary, const char *key)
{
    const char *at = strstr(dictionary, key);

    at = at ? strchr(at, ':') : NULL;
    return at ? at + 1 + strspn(at + 1, " ") : "";
}

/* Sets the view's type and byte order from NumPy's name for them, such as '<f4'. Refuses every type
 * but float16, float32 and float64. */
static enum status read_type(const char *descr, struct array_view *view, struct error *err)
{
    static const struct {
        const char *code;
        enum dtype dtype;
    } types[] = {{"f2", DTYPE_F16}, {"f4", DTYPE_F32}, {"f8", DTYPE_F64}};

    descr += strspn(descr, "'\"");
    int length = (int)min_size(strcspn(descr, "'\""), 20);
    for (size_t i = 0; length == 3 && strchr("<>", *descr) && i < COUNT_OF(types); i++)
        if (starts_with(descr + 1, types[i].code)) {
            view->dtype = types[i].dtype;
            view->big_endian = *descr == '>';
            return OK;
        }
    return fail(err, ERR_INVALID,
                "the .npy array's dtype is '%.*s', but tokens must be float32, float16 or float64",
                length, descr);
}

/* Parses a Python tuple of lengths, such as (2, 8). Returns false if it is malformed. */
static bool read_shape(const char *at, struct shape *shape)
{
    if (*at++ != '(')
        return false;
    for (char *end; at += strspn(at, ", "), *at != ')'; at = end) {
        if (*at < '0' || *at > '9' || shape->rank == MAX_RANK)
            return false;
        shape->lengths[shape->rank++] = strtoull(at, &end, 10);
    }
    return true;
}

/* Copies the header's dictionary, with a NUL after it, and sets *data to the offset of the values.
 * Returns false if the header is damaged or incomplete. */
static bool read_header(const char *body, size_t size, char dictionary[MAX_HEADER], size_t *data)
{
    uint32_t length = 0;

    if (size < LENGTH_AT + sizeof length || memcmp(body, NPY_MAGIC, VERSION_AT) != 0 ||
        body[VERSION_AT] < 1 || body[VERSION_AT] > 3)
        return false;

    size_t start = LENGTH_AT + (body[VERSION_AT] == 1 ? 2 : 4);
    memcpy(&length, body + LENGTH_AT, start - LENGTH_AT);
    if (length >= MAX_HEADER || length > size - start)
        return false;
    memcpy(dictionary, body + start, length);
    dictionary[length] = '\0';
    *data = start + length;
    return true;
}

enum status npy_parse(const char *body, size_t size, const char *hint, struct array_view *view,
                      struct error *err)
{
    char dictionary[MAX_HEADER];
    size_t data;

    if (!read_header(body, size, dictionary, &data))
        return fail(err, ERR_INVALID, "there is no whole .npy header; %s", hint);

    const char *order = value_of(dictionary, "fortran_order");
    view->column_major = starts_with(order, "True");
    if (!view->column_major && !starts_with(order, "False"))
        return fail(err, ERR_INVALID, "the .npy header gives no fortran_order; %s", hint);
    if (!read_shape(value_of(dictionary, "shape"), &view->shape))
        return fail(err, ERR_INVALID, "the .npy header gives no shape of at most %d lengths",
                    MAX_RANK);
    TRY(read_type(value_of(dictionary, "descr"), view, err));

    size_t value_bytes = dtypes[view->dtype].bytes, bytes = size - data;
    if (bytes % value_bytes || bytes / value_bytes != shape_values(&view->shape))
        return fail(err, ERR_INVALID,
                    "the .npy array has %zu bytes of data, which disagrees with its shape (%s) in "
                    "%s; %s",
                    bytes, shape_text(&view->shape).text, dtypes[view->dtype].name, hint);
    view->data = body + data;
    return OK;
}

/* The array with the type that it has in a .npy file: f16 stays f16, and any other becomes f32. */
static struct named_array as_sent(struct named_array array)
{
    array.dtype = array.dtype == DTYPE_F16 ? DTYPE_F16 : DTYPE_F32;
    return array;
}

/* The most bytes that write_file can need: a header, and the values of the first array alone. */
static size_t file_room(const struct named_array *arrays, UNUSED size_t count)
{
    struct named_array array = as_sent(*arrays);

    return 2 * ALIGNMENT + sizeof(struct shape_text) + array_bytes(&array);
}

/* Writes the first array alone as a .npy file of version 1.0, in the type that as_sent gives, and
 * sets *size. Fails if a value overflows f16. */
static enum status write_file(const struct named_array *arrays, UNUSED size_t count,
                              struct workers *workers, char *start, size_t *size, struct error *err)
{
    struct named_array array = as_sent(*arrays);
    char *dictionary = start + LENGTH_AT + sizeof(uint16_t), *out = dictionary;

    out += sprintf(out, "{'descr': '<f%zu', 'fortran_order': False, 'shape': (%s%s), }",
                   dtypes[array.dtype].bytes, shape_text(&array.shape).text,
                   array.shape.rank == 1 ? "," : "");
    while ((out + 1 - start) % ALIGNMENT)
        *out++ = ' ';
    *out++ = '\n';

    uint16_t length = (uint16_t)(out - dictionary);
    memcpy(start, NPY_MAGIC "\1\0", LENGTH_AT);
    memcpy(start + LENGTH_AT, &length, sizeof length);
    *size = (size_t)(out - start) + array_bytes(&array);
    return array_write(&array, out, workers, err);
}

const struct array_writer npy_writer = {
    .media_type = NPY_TYPE, .one_array = true, .room = file_room, .write = write_file};
