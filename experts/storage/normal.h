/* normal.h - seeded values from a normal distribution, for models that have no files. */
#pragma once

#include "base/normal.h"
#include "experts/storage/step.h"

/* A step of f32 weights, which depends on the seed and on the place of its first weight alone. */
void normal_step(uint64_t seed, size_t top, size_t left, float deviation, struct step *step);
