/* grids.h - the decoders (see types.h) for GGUF's types whose weights are entries of a grid.
 *
 * A block has 256 weights. Each decoder fills a step with the scale, subscales, indexes and signs
 * of the block's step s, for 32 rows. It looks nothing up in the grid, and only rearranges the bits
 * into the planes that codebook.h draws.
 */
#pragma once

#include "experts/storage/step.h"

void decode_iq2_xxs(plane *block, size_t s, struct step *step);
void decode_iq2_xs(plane *block, size_t s, struct step *step);
void decode_iq2_s(plane *block, size_t s, struct step *step);
void decode_iq3_xxs(plane *block, size_t s, struct step *step);
void decode_iq3_s(plane *block, size_t s, struct step *step);
