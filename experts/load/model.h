/* model.h - a checkpoint's layers in memory: first their shapes, then their weights. */
#pragma once

#include "experts/checkpoint/checkpoint.h"
#include "experts/load/loader.h"
#include "experts/run/layer.h"

struct model {
    const struct checkpoint *checkpoint; /* borrowed */
    const struct isa *isa;
    struct layer *layers; /* one for each of the checkpoint's */
    size_t layer_count;
    struct layout layout;
    size_t *first_placements; /* [layer_count + 1]: where each layer begins in the layout */
    uint8_t *block;           /* NULL until the weights are loaded */
};

/* The format and shape that a stored matrix gets in memory. */
struct matrix model_matrix_shape(const struct stored *stored, enum moed_weights weights,
                                 const struct isa *isa);

/* Gives every layer its shapes and formats. It is quick, and reads no weights. */
MUST_CHECK enum status model_plan(const struct checkpoint *checkpoint, enum moed_weights weights,
                                  const struct isa *isa, struct model **model, struct error *err);

/* Reads, checks and packs the weights as loader_fill does, and sets the layers' fingerprints and
 * ETags. After a failure the model can only be destroyed. */
MUST_CHECK enum status model_load(struct model *model, unsigned threads, load_progress *progress,
                                  void *context, struct error *err);

void model_destroy(struct model *model);

/* NULL if that layer is not among those asked for. */
const struct layer *model_layer(const struct model *model, unsigned index);
