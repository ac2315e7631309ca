/* admission.h - decides from a request's headers alone whether it may go on. */
#pragma once

#include "server/http/call.h"

/* Checks a call's headers, sets call->route and call->layer, and prepares call->body for the
 * upload. After a failure no handler may run. */
MUST_CHECK enum status admit_call(struct call *call, struct error *err);
