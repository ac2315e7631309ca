#include "tests/support/bodies.h"

#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "tests/support/test.h"

float *random_floats(uint64_t seed, size_t count)
{
    struct random random = {seed, 0};
    float *values = calloc(count + 1, sizeof *values);

    for (size_t i = 0; i < count; i++)
        values[i] = (float)(4 * random_uniform(&random) - 2);
    return values;
}

/* The header is not padded, so the data is mostly misaligned. */
struct body safetensors_body(const struct piece *pieces, size_t count)
{
    struct body body = {"Content-Type: application/x-safetensors", NULL, 0};
    FILE *out = open_memstream(&body.bytes, &body.size);
    char header[8192];
    uint64_t length = (uint64_t)sprintf(header, "{\"__metadata__\":{\"format\":\"pt\"}");

    for (size_t i = 0, offset = 0; i < count; offset += pieces[i++].size)
        length += (uint64_t)sprintf(
            header + length, ",\"%s\":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[%zu,%zu]}",
            pieces[i].name, pieces[i].dtype, pieces[i].shape, offset, offset + pieces[i].size);
    length++;
    fwrite(&length, sizeof length, 1, out);
    fprintf(out, "%s}", header);
    for (size_t i = 0; i < count; i++)
        fwrite(pieces[i].data, 1, pieces[i].size, out);
    fclose(out);
    return body;
}

struct body npy_body(const char *descr, bool fortran_order, const char *shape, const void *data,
                     size_t size)
{
    struct body body = {"Content-Type: application/x-npy", NULL, 0};
    FILE *out = open_memstream(&body.bytes, &body.size);
    char dictionary[118];

    snprintf(dictionary, sizeof dictionary, "{'descr': '%s', 'fortran_order': %s, 'shape': %s, }",
             descr, fortran_order ? "True" : "False", shape);
    fwrite("\x93NUMPY\1\0\166\0", 1, 10, out);
    fprintf(out, "%-117s\n", dictionary);
    fwrite(data, 1, size, out);
    fclose(out);
    return body;
}

struct body tokens_as_json(const float *x, size_t tokens, size_t width)
{
    struct body body = {"Content-Type: application/json", NULL, 0};
    FILE *out = open_memstream(&body.bytes, &body.size);

    fputs("{\"tokens\": [", out);
    for (size_t t = 0; t < tokens; t++) {
        for (size_t i = 0; i < width; i++)
            fprintf(out, "%s%.9g", i ? ", " : "[", (double)x[t * width + i]);
        fputs(t + 1 < tokens ? "], " : "]", out);
    }
    fputs("]}", out);
    fclose(out);
    return body;
}

struct body tokens_as_safetensors(const float *x, size_t tokens, size_t width)
{
    struct piece piece = {"tokens", "F32", "", x, tokens * width * sizeof *x};

    snprintf(piece.shape, sizeof piece.shape, "[%zu,%zu]", tokens, width);
    return safetensors_body(&piece, 1);
}

struct body tokens_as_npy(const float *x, size_t tokens, size_t width)
{
    char shape[48];

    snprintf(shape, sizeof shape, "(%zu, %zu)", tokens, width);
    return npy_body("<f4", false, shape, x, tokens * width * sizeof *x);
}

struct answer post_body(struct daemon *daemon, const char *path, struct body body,
                        const char *header)
{
    struct answer answer =
        daemon_call(daemon, "POST", path, LIST(body.content_type, header), body.bytes, body.size);

    free(body.bytes);
    return answer;
}

struct piece piece_of(const char *bytes, size_t size, const char *name)
{
    struct piece piece = {.name = name};
    json_int_t begin = 0, end = 0;
    const char *dtype = "";
    json_t *shape = NULL;
    uint64_t length;

    assert_true(size >= sizeof length);
    memcpy(&length, bytes, sizeof length);
    assert_true(length <= size - sizeof length);
    json_t *header = json_loadb(bytes + sizeof length, length, 0, NULL);
    if (json_unpack(header, "{s{ss so s[II]}}", name, "dtype", &dtype, "shape", &shape,
                    "data_offsets", &begin, &end) != 0)
        fail_msg("no tensor %s in %.*s", name, (int)length, bytes + sizeof length);
    assert_true(sizeof length + length + (size_t)end <= size);

    snprintf(piece.dtype, sizeof piece.dtype, "%s", dtype);
    json_dumpb(shape, piece.shape, sizeof piece.shape - 1, JSON_COMPACT);
    piece.data = bytes + sizeof length + length + begin;
    piece.size = (size_t)(end - begin);
    json_decref(header);
    return piece;
}

struct piece answer_piece(const struct answer *answer, const char *name)
{
    if (answer->code != 200)
        fail_msg("expected 200, but got %ld: %.500s", answer->code, answer->body);
    assert_holds(answer->head, "Content-Type: application/x-safetensors");
    return piece_of(answer->body, answer->size, name);
}

void assert_same(struct answer answer, struct answer expected)
{
    if (answer.code != 200)
        fail_msg("%ld: %s", answer.code, answer.body);
    assert_int_equal(answer.size, expected.size);
    assert_memory_equal(answer.body, expected.body, expected.size);
    answer_free(answer);
}

float *flatten(const json_t *lists, float *out)
{
    if (json_is_number(lists))
        *out++ = (float)json_number_value(lists);
    for (size_t i = 0; i < json_array_size(lists); i++)
        out = flatten(json_array_get(lists, i), out);
    return out;
}
