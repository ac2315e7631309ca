/* query.h - sets in call->request what the query of a POST to a layer asks for. */
#pragma once

#include "server/http/call.h"

/* ?top_k, and ?dtype, which takes only f32. */
MUST_CHECK enum status query_read_common(struct call *call, struct error *err);

/* ?exclude and ?logits. */
MUST_CHECK enum status query_read_router(struct call *call, struct error *err);

/* Either ?projection, or ?activation and its numbers. It makes the operation MOED_PROJECT or
 * MOED_EXPERTS. */
MUST_CHECK enum status query_read_experts(struct call *call, struct error *err);
