/* replay.h - hidden states from a file, to send in place of random tokens. */
#pragma once

#include "base/error.h"

/* Reads [..., d_model] floats from a .npy file, or from a safetensors file's tensor "tokens" or
 * else its only float tensor. There is at least one token. Free *values, whatever the result. */
MUST_CHECK enum status replay_read(const char *path, size_t d_model, float **values, size_t *tokens,
                                   struct error *err);
