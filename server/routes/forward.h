/* forward.h - the one path that a request for a layer takes, whatever its format:
 *
 *     decode, validate  ->  the batcher's queue  ->  the compute thread  ->  encode
 *
 * The call is suspended in between. Its HTTP thread decodes and encodes small bodies itself, and
 * leaves large ones to the workers.
 */
#pragma once

#include "server/http/call.h"

/* Ends a handler that has call->layer, and has set call->format_in and call->format_out. It may
 * also have set operation, f32_outputs, notes and inputs in call->request. */
MUST_CHECK enum status forward(struct call *call, struct error *err);

/* Sets what ?dtype and ?top_k ask for in call->request. */
MUST_CHECK enum status forward_read_query(struct call *call, struct error *err);
