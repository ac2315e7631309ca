/* reply.h - reads the routing out of a daemon's reply, and skips its outputs. */
#pragma once

#include <stdint.h>

#include "load/target.h"

/* Copies the experts that a reply names for so many tokens to experts[tokens][top_k]. The reply is
 * JSON if the request was, and else safetensors, and a NUL follows its bytes. Fails if any expert
 * is missing or out of range. */
MUST_CHECK enum status reply_read_experts(const char *reply, size_t bytes, enum wire request,
                                          const struct target_layer *layer, size_t tokens,
                                          int32_t *experts, struct error *err);

/* The same for a safetensors reply, and it copies weights[tokens][top_k] too. */
MUST_CHECK enum status reply_read_routing(const char *reply, size_t bytes,
                                          const struct target_layer *layer, size_t tokens,
                                          int32_t *experts, float *weights, struct error *err);
