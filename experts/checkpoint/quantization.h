/* quantization.h - what a config's quantization_config adds to the tensors' own types. */
#pragma once

#include "experts/checkpoint/model_config.h"

/* Refuses a method that moed does not read, and sets b's tiles: the tensors say how each matrix is
 * stored, but not how many weights share a scale. quantization may be NULL. */
void read_quantization(struct reader *r, json_t *quantization, struct model_config *config);
