/* safetensors_write.c - named arrays as a safetensors file: a 64-bit length, that many bytes of
 * JSON, and the data. */
#include <stdint.h>

#include "base/decimal.h"
#include "wire/writer.h"

enum {
    ALIGNMENT = 8,     /* of the data's start */
    ENTRY_BYTES = 128, /* room for an array's JSON, without its name and its lengths */
};

/* The most bytes that write_file can need for these arrays, with the header. */
static size_t file_room(const struct named_array *arrays, size_t count)
{
    size_t bytes = sizeof(uint64_t) + ALIGNMENT;

    for (const struct named_array *a = arrays; a < arrays + count; a++)
        bytes += ENTRY_BYTES + strlen(a->name) + sizeof(struct shape_text) + array_bytes(a);
    return bytes;
}

/* Prints an array's member of the JSON, and returns its end. Every reply passes through here, and
 * sprintf would take several times as long. */
static char *print_entry(char *out, const struct named_array *array, size_t offset)
{
    out = stpcpy(stpcpy(out, "\""), array->name);
    out = stpcpy(stpcpy(out, "\":{\"dtype\":\""), dtypes[array->dtype].name);
    out = stpcpy(stpcpy(out, "\",\"shape\":["), shape_text(&array->shape).text);
    out = decimal_print_count(stpcpy(out, "],\"data_offsets\":["), offset);
    out = decimal_print_count(stpcpy(out, ","), offset + array_bytes(array));
    return stpcpy(out, "]}");
}

/* Writes the length and the JSON, which lists the arrays last first and is padded with spaces to a
 * multiple of 8 bytes. Returns where the data begins. */
static char *write_header(const struct named_array *arrays, size_t count, char *start)
{
    char *header = start + sizeof(uint64_t), *out = header;
    size_t offset = 0;

    for (size_t i = count; i-- > 0; offset += array_bytes(&arrays[i]))
        out = print_entry(stpcpy(out, out == header ? "{" : ","), &arrays[i], offset);
    *out++ = '}';
    while ((out - header) % ALIGNMENT)
        *out++ = ' ';

    uint64_t header_bytes = (uint64_t)(out - header);
    memcpy(start, &header_bytes, sizeof header_bytes);
    return out;
}

/* Writes the header and then the arrays' data, last array first, and sets *size. Fails if a value
 * overflows its 16-bit dtype. */
static enum status write_file(const struct named_array *arrays, size_t count,
                              struct workers *workers, char *start, size_t *size, struct error *err)
{
    char *out = write_header(arrays, count, start);

    for (size_t i = count; i-- > 0; out += array_bytes(&arrays[i]))
        TRY(array_write(&arrays[i], out, workers, err));
    *size = (size_t)(out - start);
    return OK;
}

const struct array_writer safetensors_writer = {
    .media_type = SAFETENSORS_TYPE, .room = file_room, .write = write_file};
