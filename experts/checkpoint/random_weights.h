/* random_weights.h - seeded random layers, for the demo, presets and --random-weights. */
#pragma once

#include "experts/checkpoint/checkpoint.h"
#include "experts/checkpoint/model_config.h"

/* Gives the layer random matrices and biases, in the shapes that config calls for, and its experts
 * their activations. The layer must have its index, which chooses the seeds, its rule and a zeroed
 * array of experts. Only seeds are recorded here; the loader draws the values, and rounds them to
 * type. */
void random_layer(const struct model_config *config, enum storage type, struct stored_layer *layer);
