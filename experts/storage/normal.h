/* normal.h - seeded values from a normal distribution, for models that have no files. */
#pragma once

#include "experts/storage/step.h"

/* A step of f32 weights, which depends on the seed and on the place of its first weight alone. */
void normal_step(uint64_t seed, size_t top, size_t left, float deviation, struct step *step);

/* The nth of a seed's rows, with deviation 1, each value drawn by itself. */
void normal_row(uint64_t seed, size_t nth, size_t count, float *values);
