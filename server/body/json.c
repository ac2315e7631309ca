/* json.c - {"tokens": [[...]]} in, and {"outputs": [[...]], ...} out. */
#include <stdio.h>

#include "server/body/body.h"
#include "server/body/json_numbers.h"

static enum status read_member(void *context, const char *key, struct json_cursor *cursor,
                               struct error *err)
{
    struct request *request = context;
    struct tensor *input;

    TRY(request_input(request, key, &input, err));
    if (cursor_take(cursor, "null"))
        return OK;
    return read_numbers(cursor, request, input, input == &request->inputs[INPUT_TOKENS], err);
}

static enum status decode(const char *body, size_t size, struct request *request, struct error *err)
{
    struct json_cursor cursor = cursor_over(body, size);
    int first = cursor_peek(&cursor);

    if (first != '{')
        return fail(err, ERR_INVALID,
                    "the body %s; send {\"tokens\": [[...]]} in UTF-8, a .npy file, or safetensors "
                    "with Content-Type: %s (" BINARY_HINT ")",
                    first < 0 ? "is empty" : "is not a JSON object", safetensors_format.media_type);
    TRY(cursor_object(&cursor, read_member, request, err));
    return cursor_end(&cursor, "the body's end", err);
}

static size_t reply_bytes(const struct request *request)
{
    size_t bytes = sizeof "{\"outputs\":,\"experts\":,\"weights\":}\n";

    for (size_t i = 0; i < request->result_count; i++)
        bytes += printed_bytes(&request->results[i]);
    return bytes;
}

static enum status encode(const struct request *request, struct reply *reply, struct error *err)
{
    char *out = reply->buffer.bytes;

    (void)err;
    for (size_t i = 0; i < request->result_count; i++) {
        out += sprintf(out, "%c\"%s\":", i ? ',' : '{', request->results[i].name);
        out = print_numbers(out, &request->results[i], request->workers);
    }
    out += sprintf(out, "}\n");
    reply->size = (size_t)(out - reply->buffer.bytes);
    return OK;
}

const struct body_format json_format = {
    .media_type = JSON_TYPE,
    .decode = decode,
    .reply_bytes = reply_bytes,
    .encode = encode,
};
