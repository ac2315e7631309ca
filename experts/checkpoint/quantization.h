/* quantization.h - what a config's quantization_config adds to the tensors' own types. */
#pragma once

#include "experts/checkpoint/model_config.h"

/* Refuses a quantization method that moed does not read, and sets config's scale_blocks. The
 * tensors show how each matrix is stored, but not how many weights share a scale. quantization is
 * the JSON object quantization_config, or NULL. */
void read_quantization(struct reader *r, json_t *quantization, struct model_config *config);
