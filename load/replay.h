/* replay.h - hidden states from a file, to send in place of random tokens. */
#pragma once

#include "base/error.h"

/* Reads an array of [..., d_model] floats into *values, and sets *tokens to its number of rows, at
 * least 1. The file is .npy or safetensors. Of a safetensors file it reads the tensor named
 * "tokens", or else the only float tensor. Free *values, whatever the result.
 *
 * It refuses a value that is not finite, and a file larger than a quarter of the usable memory. */
MUST_CHECK enum status replay_read(const char *path, size_t d_model, float **values, size_t *tokens,
                                   struct error *err);
