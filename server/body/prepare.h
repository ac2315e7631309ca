/* prepare.h - turns a decoded request into a span for the engine, and the arrays of its reply. */
#pragma once

#include "server/body/request.h"

/* Validates the inputs, and makes the span to run and the results that it will fill. Nothing points
 * into the body afterwards. Too much work is ERR_TOO_LARGE, and a full queue is ERR_BUSY. */
MUST_CHECK enum status request_prepare(struct request *request, struct error *err);
