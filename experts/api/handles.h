/* handles.h - what stands behind the handles of moed.h. */
#pragma once

#include "experts/load/model.h"
#include "experts/moed.h"

struct moed_layer {
    const struct layer *layer;
    struct demands demands;
    const char *experts_only; /* as in moed_layer_info */
    bool ready;               /* false until the weights are loaded */
    bool from_memory;         /* it was made by moed_pack or moed_layer_create */
};

struct moed_model {
    struct checkpoint *checkpoint;
    struct model *model;
    struct moed_model_info info;
    struct moed_layer *handles;     /* [info.layer_count] */
    struct moed_layer_info *layers; /* likewise */
    const char *kernels[FORMAT_COUNT + 1];
};

/* The matrices are kept as a layer whose experts have only an up matrix, so that the code for
 * layers can multiply them. */
struct moed_matrices {
    struct moed_layer handle;
    struct layer layer;
    uint8_t *own_block; /* NULL if the caller gave the memory */
    size_t block_bytes;
    struct sharing sharing;
    struct expert experts[];
};

/* Casts a caller's error buffer to a struct error. The engine's enum status and struct error are
 * the statuses and the buffer of moed.h under shorter names, which model.c asserts. */
static inline struct error *as_error(char *buffer)
{
    return (struct error *)buffer;
}

/* Replaces 0 by moed_default_threads. More than MOED_MAX_THREADS is
 * ERR_USAGE. */
MUST_CHECK enum status choose_threads(unsigned *threads, struct error *err);

/* Replaces 0 by the default of 512. More than MOED_MAX_BATCH_TOKENS is ERR_USAGE. */
MUST_CHECK enum status choose_batch_tokens(size_t *tokens, struct error *err);
