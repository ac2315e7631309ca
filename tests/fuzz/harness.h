/* harness.h - what the libFuzzer targets share. `make fuzz` builds each fuzz_NAME.c here, and
 * starts it on the files in seeds/NAME/. */
#pragma once

#include <stdlib.h>

#include "server/body/body.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Unlike assert, it does not depend on NDEBUG. */
#define require(condition) ((condition) ? (void)0 : abort())

/* Takes a body for a layer that is 2 wide, with 4 experts and top-2, down the request path, and
 * encodes the reply in its own format and in JSON. It does so as /forward, as /experts and as a
 * projection, and returns whether any of them accepted the body. */
bool fuzz_body(const struct body_format *format, const uint8_t *data, size_t size);
