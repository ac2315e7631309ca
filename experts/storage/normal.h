/* normal.h - seeded values from a normal distribution, for models that have no files. */
#pragma once

#include "base/normal.h"
#include "experts/storage/step.h"

/* Draws a step of f32 weights with this standard deviation. They depend only on the seed, and on
 * the row (top) and column (left) of the first weight. */
void normal_step(uint64_t seed, size_t top, size_t left, float deviation, struct step *step);
