/* model.h - a checkpoint's layers in memory: first their shapes, then their weights. */
#pragma once

#include "experts/checkpoint/checkpoint.h"
#include "experts/load/loader.h"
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
    struct layout layout;
    size_t *first_placements; /* [layer_count + 1]: where each layer begins in the layout */
    uint8_t *block;           /* NULL until the weights are loaded */
};

/* Gives every layer its shapes and formats. It is quick, and reads no weights. */
MUST_CHECK enum status model_plan(const struct checkpoint *checkpoint, enum weights weights,
                                  const struct isa *isa, struct model **model, struct error *err);

/* Reads, checks and packs the weights as loader_fill does, and sets the layers' fingerprints and
 * ETags. After a failure the model can only be destroyed. */
MUST_CHECK enum status model_load(struct model *model, unsigned threads, load_progress *progress,
                                  void *context, struct error *err);

void model_destroy(struct model *model);

/* NULL if that layer is not among those asked for. */
const struct layer *model_layer(const struct model *model, unsigned index);
