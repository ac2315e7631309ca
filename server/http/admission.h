/* admission.h - decides from a request's headers alone whether it may go on. */
#pragma once

#include "server/http/call.h"

/* Sets call->route and call->layer, gives call->request its layer and budget, and prepares
 * call->body for the upload. It refuses a call whose Origin, Host, key, path, method, query, size,
 * encoding or If-Match is wrong, or that needs the weights while the service is not ready. After a
 * failure no handler may run. */
MUST_CHECK enum status admit_call(struct call *call, struct error *err);
