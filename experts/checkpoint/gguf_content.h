/* gguf_content.h - tells a GGUF model from the other things that are saved as GGUF files. */
#pragma once

#include <jansson.h>

#include "base/error.h"

/* Fails, saying what the file is, if its metadata shows that nothing in it can be served: it is an
 * adapter, a vision projector, an importance matrix or a control vector, it names no architecture,
 * or its weights expect rotated inputs. path is for the message. */
MUST_CHECK enum status gguf_check_content(const char *path, json_t *metadata, struct error *err);
