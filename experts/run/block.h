/* block.h - runs a batch through any layer, with or without latent projections. */
#pragma once

#include "experts/run/layer.h"

/* As layer_run, which it calls once for most layers. A layer with latent projections takes several
 * OpenMP regions. */
void block_run(const struct layer *layer, struct workspace *workspace, struct moed_span *spans,
               size_t span_count);
