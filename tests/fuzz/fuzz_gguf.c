/* The GGUF parser. */
#include "experts/checkpoint/gguf.h"
#include "tests/fuzz/harness.h"

static enum status visit(void *context, const struct gguf_tensor *tensor, struct error *err)
{
    size_t size = *(size_t *)context;

    (void)err;
    require(tensor->rank <= GGUF_MAX_RANK);
    require(tensor->offset <= size && tensor->bytes <= size - tensor->offset);
    return OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    json_t *metadata = json_object();
    struct error err;
    enum status status = gguf_parse(data, size, metadata, visit, &size, &err);

    require(status == OK || status == ERR_INVALID);
    json_decref(metadata);
    return 0;
}
