/* grids.h - the decoders (see types.h) for GGUF's types whose weights are entries of a grid.
 *
 * A block has 256 weights. The decoders keep its indexes as they are, and only rearrange its bits
 * into the planes that codebook.h draws.
 */
#pragma once

#include "experts/storage/step.h"

void decode_iq2_xxs(plane *block, size_t s, struct step *step);
void decode_iq2_xs(plane *block, size_t s, struct step *step);
void decode_iq2_s(plane *block, size_t s, struct step *step);
void decode_iq3_xxs(plane *block, size_t s, struct step *step);
void decode_iq3_s(plane *block, size_t s, struct step *step);
