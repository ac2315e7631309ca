/* outcome.h - how a call ends: its status code, its error reply, its counts and its log line. */
#pragma once

#include "server/http/call.h"

/* Turns call->status into call->code and the reply to send, which echoes any X-Request-Id. Counts
 * the call, and logs it if it failed or --log-requests is set. Then frees the body and the
 * request. */
void outcome_conclude(struct call *call);

/* Logs a call whose connection was cut off. */
void outcome_log_lost(const struct call *call, const char *reason);
