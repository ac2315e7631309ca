/* forward.h - the one path that a request for a layer takes, whatever its format:
 *
 *     decode, validate  ->  the batcher's queue  ->  the compute thread  ->  encode
 *
 * The call is suspended in between. Its HTTP thread decodes and encodes small bodies itself, and
 * leaves large ones to the workers.
 */
#pragma once

#include "server/http/call.h"

/* Suspends a call, and sends it along that path under the service's limits. The call counts as
 * active from here on. It fails at once if the service is not ready, or if the layer cannot do the
 * operation.
 *
 * A handler ends with this once it has set call->format_in and call->format_out. Beforehand it may
 * set the operation, f32_outputs, notes and inputs of call->request. The route's path must name a
 * layer. */
MUST_CHECK enum status forward(struct call *call, struct error *err);
