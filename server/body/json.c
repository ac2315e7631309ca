/* json.c - {"tokens": [[...]]} in, and {"outputs": [[...]], ...} out. */
#include "server/body/body.h"
#include "server/body/json_read.h"

/* Reads one member of the body's object into the input of that name. An unknown or repeated key is
 * refused, and a null is left as absent. Each row of tokens must be as wide as the layer takes. */
static enum status read_member(void *context, const char *key, struct json_cursor *cursor,
                               struct error *err)
{
    struct request *request = context;
    struct array_view *input;

    TRY(request_input(request, key, &input, err));
    if (cursor_take(cursor, "null"))
        return OK;
    return read_numbers(cursor, request, input, input == &request->inputs[INPUT_TOKENS], err);
}

/* Reads a body that is one JSON object, and nothing more, into the request's inputs. */
static enum status decode(const char *body, size_t size, struct request *request, struct error *err)
{
    struct json_cursor cursor = cursor_over(body, size);
    int first = cursor_peek(&cursor);

    if (first != '{')
        return fail(err, ERR_INVALID,
                    "the body %s; send {\"tokens\": [[...]]} in UTF-8, a .npy file, or safetensors "
                    "with Content-Type: %s (" BINARY_HINT ")",
                    first < 0 ? "is empty" : "is not a JSON object", SAFETENSORS_TYPE);
    TRY(cursor_object(&cursor, read_member, request, err));
    return cursor_end(&cursor, "the body's end", err);
}

const struct body_format json_format = {.decode = decode, .writer = &json_writer};
