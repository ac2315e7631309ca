/* JSON bodies and their arrays of numbers. What is accepted must be JSON to jansson too. */
#include "base/text.h"
#include "tests/fuzz/harness.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const char *text = (const char *)data;
    size_t mark = byte_order_mark(text, size);

    if (fuzz_body(&json_format, data, size)) {
        json_t *json = json_loadb(text + mark, size - mark, JSON_DECODE_INT_AS_REAL, NULL);
        require(json);
        json_decref(json);
    }
    return 0;
}
