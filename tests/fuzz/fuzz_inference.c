/* The bodies of /v2. The first byte says how many bytes at the end are binary. */
#include "server/body/inference.h"
#include "tests/fuzz/harness.h"

static size_t json_size;

static enum status decode(const char *body, size_t size, struct request *request, struct error *err)
{
    request->notes = json_pack("{sI}", JSON_LENGTH_HEADER, (json_int_t)json_size);
    return inference_format.decode(body, size, request, err);
}

static enum status encode(const struct request *request, struct reply *reply, struct error *err)
{
    TRY(inference_encode(request, reply, err));
    json_t *json = json_loadb(reply->buffer.bytes, reply->size, JSON_DISABLE_EOF_CHECK, NULL);
    require(json);
    json_decref(json);
    return OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct body_format format = {
        .decode = decode, .reply_bytes = inference_reply_bytes, .encode = encode};

    if (size > 0 && data[0] < size) {
        json_size = size - 1 - data[0];
        fuzz_body(&format, data + 1, size - 1);
    }
    return 0;
}
