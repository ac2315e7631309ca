/* upload.h - collects a request's body in call->body. A route that takes none discards it. */
#pragma once

#include "server/http/call.h"

/* ERR_TOO_LARGE if a body of that many bytes is past --max-body-mb. */
MUST_CHECK enum status upload_check_size(const struct call *call, size_t size, struct error *err);

/* Prepares an empty body, which takes memory only as its bytes arrive. But it fails with ERR_BUSY
 * if the budget has no room for the declared size, so a client is refused before it sends a body
 * that cannot fit. */
MUST_CHECK enum status upload_begin(struct call *call, struct error *err);
/* Adds bytes to the body, or discards them if the route takes no body. Fails with ERR_TOO_LARGE
 * past --max-body-mb, and with ERR_BUSY if the budget has no room for the rest of the declared
 * size. */
MUST_CHECK enum status upload_append(struct call *call, const char *bytes, size_t size,
                                     struct error *err);
