/* block_weights.h - the weights of one block, put together as the engine or the daemon needs them.
 *
 * Only a graph tells which matrices, scales and biases belong together. So this is made when a
 * block first runs, and is kept with the weight of its down projection.
 */
#pragma once

#include "llama/pattern.h"

struct block_weights {
    /* The tensors that it was made of: each projection's matrices, scales and biases. */
    const struct ggml_tensor *tensors[MOED_PROJECTION_COUNT][3];

    enum { BLOCK_IN_PIECES, BLOCK_IN_MEMORY, BLOCK_AT_DAEMON } place;
    struct moed_layer *layer;                                     /* if it is in memory */
    unsigned layer_index;                                         /* if it is at the daemon */
    struct moed_fingerprints fingerprints[MOED_PROJECTION_COUNT]; /* likewise */
};

/* A block's weights, which the first call makes and keeps with the down projection. NULL if the
 * block cannot run as one call, as when ggml has kept one of its matrices, or if its tensors are
 * not those of the first call. Any thread may call this. */
const struct block_weights *block_weights_of(const struct block *block);

/* Frees the weights and their engine's layer, but not the matrices. NULL is ignored. */
void block_weights_destroy(struct block_weights *weights);
