#include "llama/block_weights.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "llama/buffer.h"

enum { MATRICES, SCALES, BIASES };

/* Fills weights->tensors with each projection's matrices, scales and biases; NULL where the block
 * has none. */
static void list_tensors(const struct block *block, struct block_weights *weights)
{
    for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
        const struct linear *linear = &block->linears[p];
        weights->tensors[p][MATRICES] = linear->product ? linear->product->src[0] : NULL;
        weights->tensors[p][SCALES] = linear->scales;
        weights->tensors[p][BIASES] = linear->biases;
    }
}

/* Creates weights->layer, the engine's layer, from the packed matrices, the scales and the biases.
 * Returns false if a matrix is not packed in this process, or the engine refuses the layer. */
static bool make_layer(struct block_weights *weights)
{
    struct moed_linear linears[MOED_PROJECTION_COUNT] = {0};
    char error[MOED_ERROR_BYTES];

    for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
        const struct ggml_tensor **tensors = weights->tensors[p];
        if (!tensors[MATRICES])
            continue;
        const struct weight *weight = weight_of(tensors[MATRICES]);
        if (!weight || !weight->matrices)
            return false;
        linears[p] = (struct moed_linear){
            .matrices = weight->matrices,
            .scales = tensors[SCALES] ? tensors[SCALES]->data : NULL,
            .biases = tensors[BIASES] ? tensors[BIASES]->data : NULL,
        };
    }
    return moed_layer_create(linears, &weights->layer, error) == MOED_OK;
}

/* The fingerprint of the nth of so many equal shares of each expert's floats; 0 for no tensor. */
static uint64_t fingerprint_floats(const struct ggml_tensor *tensor, size_t experts, size_t nth,
                                   size_t shares)
{
    if (!tensor)
        return 0;
    const size_t floats = (size_t)ggml_nelements(tensor) / experts;
    return moed_fingerprint(&(struct moed_tensor){
        .type = "F32",
        .count = experts,
        .rows = 1,
        .cols = floats / shares,
        .data = (const float *)tensor->data + nth * floats / shares,
        .stride = floats * sizeof(float),
    });
}

/* For a block at the daemon, sets its layer_index and the fingerprints of each projection's
 * matrices, biases and scales. Returns false unless the daemon has all the matrices, in one
 * layer. */
static bool take_fingerprints(struct block_weights *weights)
{
    weights->layer_index = weight_of(weights->tensors[MOED_DOWN][MATRICES])->role.layer;
    for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
        const struct ggml_tensor **tensors = weights->tensors[p];
        if (!tensors[MATRICES])
            continue;
        const struct weight *weight = weight_of(tensors[MATRICES]);
        if (!weight || !weight->fingerprints[p] || weight->role.layer != weights->layer_index)
            return false;
        const size_t experts = (size_t)tensors[MATRICES]->ne[2];
        weights->fingerprints[p] = (struct moed_fingerprints){
            .matrix = weight->fingerprints[p],
            .bias = fingerprint_floats(tensors[BIASES], experts, p - weight->role.first,
                                       weight->role.count),
            .scale = fingerprint_floats(tensors[SCALES], experts, 0, 1),
        };
    }
    return true;
}

/* Copies wanted, gives the copy an engine's layer or the daemon's fingerprints, and keeps it in
 * down->block. If that cannot be done, its place is BLOCK_IN_PIECES. If two threads do this at
 * once, both return the copy that was finished first. Returns NULL if memory runs out. */
static struct block_weights *make_once(struct weight *down, const struct block_weights *wanted)
{
    struct block_weights *made = malloc(sizeof *made), *earlier = NULL;

    if (!made)
        return NULL;
    *made = *wanted;
    if (down->matrices)
        made->place = make_layer(made) ? BLOCK_IN_MEMORY : BLOCK_IN_PIECES;
    else
        made->place = take_fingerprints(made) ? BLOCK_AT_DAEMON : BLOCK_IN_PIECES;
    if (atomic_compare_exchange_strong(&down->block, &earlier, made))
        return made;
    block_weights_destroy(made);
    return earlier;
}

const struct block_weights *block_weights_of(const struct block *block)
{
    struct block_weights wanted = {0};

    struct weight *down = weight_of(block->linears[MOED_DOWN].product->src[0]);
    if (!down)
        return NULL;
    list_tensors(block, &wanted);
    const struct block_weights *weights = atomic_load(&down->block);
    if (!weights)
        weights = make_once(down, &wanted);
    if (!weights || weights->place == BLOCK_IN_PIECES ||
        memcmp(weights->tensors, wanted.tensors, sizeof wanted.tensors) != 0)
        return NULL;
    return weights;
}

void block_weights_destroy(struct block_weights *weights)
{
    if (weights)
        moed_layer_destroy(weights->layer);
    free(weights);
}
