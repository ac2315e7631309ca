/* The safetensors parser, as checkpoints use it, and then as bodies do. */
#include "tests/fuzz/harness.h"

static enum status visit(void *context, const struct safetensor *tensor, struct error *err)
{
    size_t size = *(size_t *)context;

    (void)err;
    require(tensor->offset <= size && tensor->bytes <= size - tensor->offset);
    return OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err;
    enum status status = safetensors_parse(data, size, visit, &size, &err);

    require(!fuzz_body(&safetensors_format, data, size) || status == OK);
    return 0;
}
