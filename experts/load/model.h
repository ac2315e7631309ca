/* model.h - a checkpoint's layers in memory: first their shapes, then their weights. */
#pragma once

#include "experts/checkpoint/checkpoint.h"
#include "experts/run/layer.h"

enum weights {
    WEIGHTS_STORED,
    WEIGHTS_F32,
    WEIGHTS_BF16,
    WEIGHTS_Q8,
    WEIGHTS_Q4,
    WEIGHTS_BF16_PLAIN, /* without the lossless packing that bf16 otherwise gets */
    WEIGHTS_COUNT,
};

/* As --weights spells them. */
extern const char *const weights_names[WEIGHTS_COUNT];

struct model {
    const struct checkpoint *checkpoint; /* borrowed */
    const struct isa *isa;
    struct layer *layers; /* one for each of the checkpoint's */
    size_t layer_count;
    size_t bytes;       /* the memory that the weights take once loaded, */
    size_t spill_bytes; /* and an allowance for what packed bf16 spills beyond that */

    /* The loader's own. */
    struct part *parts; /* in the order in which they lie in memory */
    size_t part_count;
    uint8_t *memory;
};

/* Gives every layer its shapes and formats. It is quick, and reads no weights. */
MUST_CHECK enum status model_plan(const struct checkpoint *checkpoint, enum weights weights,
                                  const struct isa *isa, struct model **model, struct error *err);

/* Hears how many of model->bytes are done, many times a second, on the thread that called
 * model_load. Returning false ends the load with ERR_CANCELLED. */
typedef bool load_progress(void *context, size_t bytes_done);

/* Reads and packs the weights on a team of threads, and sets the fingerprints. progress may be
 * NULL. After a failure the model can only be destroyed.
 *
 * A fingerprint is the 64-bit FNV-1a hash, in 16 hex digits, of the first 256 stored bytes (or all,
 * if fewer) of: the router; then the gate, up and down of each routed expert, and of the shared
 * one. An up that is in its gate's tensor is left out. The bytes are taken as they lie in the file,
 * from the matrix's first on. */
MUST_CHECK enum status model_load(struct model *model, unsigned threads, load_progress *progress,
                                  void *context, struct error *err);

void model_destroy(struct model *model);

/* NULL if that layer is not among those asked for. */
const struct layer *model_layer(const struct model *model, unsigned index);
