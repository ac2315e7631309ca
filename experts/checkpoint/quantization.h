/* quantization.h - what a config's quantization_config adds to the tensors' own types. */
#pragma once

#include "experts/checkpoint/model_config.h"

/* Refuses a quantization method or transform that moed does not read, and sets config's
 * scale_blocks and, for GPTQ and AWQ, their layout. The tensors show how each matrix is stored, but
 * not how many weights share a scale; if the config does not either, the candidates are 128 x 128
 * and 1 x 32. quantization is the JSON object quantization_config, or NULL. */
void read_quantization(struct reader *r, json_t *quantization, struct model_config *config);
