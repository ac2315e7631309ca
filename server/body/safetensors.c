/* safetensors.c - the JSON body's keys, as the tensors of a safetensors file. */
#include <stdio.h>
#include <string.h>

#include "server/body/body.h"

enum {
    MAX_HEADER_IN = 64 << 10, /* bounds what jansson allocates, which is outside the budget */
    MAX_HEADER_OUT = 1024,
};

struct reading {
    const char *body;
    struct request *request;
    bool refused; /* by us, so the body itself is sound */
};

static enum status take_tensor(struct reading *reading, const struct safetensor *sent,
                               struct error *err)
{
    struct tensor *input;

    TRY(request_input(reading->request, sent->name, &input, err));
    if (!dtype_is_float(sent->dtype) && sent->dtype != DTYPE_I32 && sent->dtype != DTYPE_I64)
        return fail(err, ERR_INVALID,
                    "%s is %.20s; floats must be F32, BF16, F16 or F64, and integers I32 or I64",
                    input->name, sent->dtype_name);
    input->data = reading->body + sent->offset;
    input->dtype = sent->dtype;
    input->shape.rank = sent->rank;
    for (size_t i = 0; i < sent->rank; i++)
        input->shape.lengths[i] = sent->shape[i];
    return OK;
}

static enum status visit(void *context, const struct safetensor *sent, struct error *err)
{
    struct reading *reading = context;
    enum status status = take_tensor(reading, sent, err);

    reading->refused = status != OK;
    return status;
}

static enum status decode(const char *body, size_t size, struct request *request, struct error *err)
{
    struct reading reading = {body, request, false};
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

static size_t reply_bytes(const struct request *request)
{
    size_t bytes = MAX_HEADER_OUT;

    for (size_t i = 0; i < request->result_count; i++)
        bytes += result_bytes(&request->results[i]);
    return bytes;
}

/* The results go last first, so that 16-bit outputs cannot misalign what follows them. */
static enum status encode(const struct request *request, struct reply *reply, struct error *err)
{
    char *header = reply->buffer.bytes + sizeof(uint64_t), *out = header;
    size_t offset = 0;

    for (size_t i = request->result_count; i-- > 0; offset += result_bytes(&request->results[i])) {
        const struct result *result = &request->results[i];
        out += sprintf(out, "%c\"%s\":{\"dtype\":\"%s\",\"shape\":[%s],\"data_offsets\":[%zu,%zu]}",
                       out == header ? '{' : ',', result->name, dtypes[result->dtype].name,
                       shape_text(&result->shape).text, offset, offset + result_bytes(result));
    }
    *out++ = '}';
    while ((out - header) % 8)
        *out++ = ' ';
    uint64_t header_bytes = (uint64_t)(out - header);
    memcpy(reply->buffer.bytes, &header_bytes, sizeof header_bytes);

    for (size_t i = request->result_count; i-- > 0; out += result_bytes(&request->results[i]))
        TRY(result_write(&request->results[i], out, request->workers, err));
    reply->size = (size_t)(out - reply->buffer.bytes);
    return OK;
}

const struct body_format safetensors_format = {
    .media_type = "application/x-safetensors",
    .decode = decode,
    .reply_bytes = reply_bytes,
    .encode = encode,
};
