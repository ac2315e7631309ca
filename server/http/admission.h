/* admission.h - decides from a request's headers alone whether it may go on. */
#pragma once

#include "server/http/call.h"

/* Sets call->route and call->layer, and readies call->body. On failure no handler may run. */
MUST_CHECK enum status admit_call(struct call *call, struct error *err);
