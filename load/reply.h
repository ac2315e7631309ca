/* reply.h - reads the routing out of a daemon's reply, and skips its outputs. */
#pragma once

#include "load/traffic.h"

/* Checks the reply to a message. From a reply of /forward it copies the experts to
 * message->experts, and fails if any is missing or out of range. A NUL must follow the reply's
 * bytes. */
MUST_CHECK enum status reply_read(const struct target *target, struct message *message,
                                  const char *reply, size_t bytes, struct error *err);

/* Copies experts and weights, both [tokens][top_k], out of a safetensors reply of /route. */
MUST_CHECK enum status reply_read_routing(const char *reply, size_t bytes,
                                          const struct target_layer *layer, size_t tokens,
                                          int32_t *experts, float *weights, struct error *err);
