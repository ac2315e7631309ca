/* The bodies of /v2. The first byte says how many bytes at the end are binary. */
#include "server/body/inference.h"
#include "tests/fuzz/harness.h"

static size_t json_size;

static enum status decode(const char *body, size_t size, struct request *request, struct error *err)
{
    request->notes = json_pack("{sI}", JSON_LENGTH_HEADER, (json_int_t)json_size);
    return inference_format.decode(body, size, request, err);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct body_format format = {.decode = decode};

    if (size > 0 && data[0] < size) {
        json_size = size - 1 - data[0];
        fuzz_body(&format, data + 1, size - 1);
    }
    return 0;
}
