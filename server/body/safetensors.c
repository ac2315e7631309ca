/* safetensors.c - the JSON body's keys, as the tensors of a safetensors file. */
#include <string.h>

#include "server/body/body.h"

enum {
    MAX_HEADER_IN = 64 << 10, /* bounds what jansson allocates, which is outside the budget */
};

struct safetensors_body {
    const char *body;
    struct request *request;
    bool refused; /* whether take_tensor failed, and not the parser */
};

/* Makes a tensor of the body the request's input of that name, without copying its data. It refuses
 * an unknown or repeated name, and a type other than F32, BF16, F16, F64, I32 and I64. */
static enum status take_tensor(struct safetensors_body *reading, const struct safetensor *sent,
                               struct error *err)
{
    struct array_view *input;

    TRY(request_input(reading->request, sent->name, &input, err));
    if (!dtype_is_float(sent->dtype) && sent->dtype != DTYPE_I32 && sent->dtype != DTYPE_I64)
        return fail(err, ERR_INVALID,
                    "%s is %.20s; floats must be F32, BF16, F16 or F64, and integers I32 or I64",
                    input->name, sent->dtype_name);
    const char *name = input->name; /* the header's copy lasts only as long as the visit */
    *input = view_of_safetensor(reading->body, sent);
    input->name = name;
    return OK;
}

/* Calls take_tensor, and notes a refusal, so that decode does not report it as a damaged body. */
static enum status visit(void *context, const struct safetensor *sent, struct error *err)
{
    struct safetensors_body *reading = context;
    enum status status = take_tensor(reading, sent, err);

    reading->refused = status != OK;
    return status;
}

/* Makes each tensor of a safetensors body the request's input of that name, without copying. A
 * header longer than MAX_HEADER_IN is ERR_TOO_LARGE. */
static enum status decode(const char *body, size_t size, struct request *request, struct error *err)
{
    struct safetensors_body reading = {body, request, false};
    uint64_t header = 0;

    memcpy(&header, body, min_size(size, sizeof header));
    if (header > MAX_HEADER_IN && header < size)
        return fail(err, ERR_TOO_LARGE, "the safetensors header has %zu bytes, but the limit is %d",
                    (size_t)header, MAX_HEADER_IN);

    enum status status = safetensors_parse(body, size, visit, &reading, err);
    if (status != OK && !reading.refused)
        error_set(err, "bad safetensors body: %s; " BINARY_HINT, err->message);
    return status;
}

const struct body_format safetensors_format = {.decode = decode, .writer = &safetensors_writer};
