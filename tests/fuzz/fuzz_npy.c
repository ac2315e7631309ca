/* .npy bodies. */
#include "tests/fuzz/harness.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_body(&npy_format, data, size);
    return 0;
}
