/* model.h - a checkpoint's layers in memory. model_plan gives them their shapes, and model_load
 * then gives them their weights. */
#pragma once

#include "experts/checkpoint/checkpoint.h"
#include "experts/load/loader.h"
#include "experts/load/sharing.h"
#include "experts/run/layer.h"

struct model {
    const struct checkpoint *checkpoint; /* borrowed */
    const struct isa *isa;
    struct layer *layers; /* one for each of the checkpoint's */
    size_t layer_count;
    struct layout layout;
    size_t *first_placements; /* [layer_count + 1]: each layer's first index in the layout */
    uint8_t *block;           /* NULL until the weights are loaded */
    bool no_numa;             /* as in moed_options; it may be set until the load */
    struct sharing sharing;
};

/* The format and shape that a stored matrix gets in memory, under this --weights choice and
 * instruction set. The result has no panels yet. bf16 becomes 12-bit bf16 if the instruction set
 * packs it, unless weights is MOED_WEIGHTS_BF16_PLAIN. */
struct matrix model_matrix_shape(const struct stored *stored, enum moed_weights weights,
                                 const struct isa *isa);

/* Makes a model in which every matrix has its shape, its format and its place in the layout. It is
 * quick, and reads no weights. The checkpoint must outlast the model. */
MUST_CHECK enum status model_plan(const struct checkpoint *checkpoint, enum moed_weights weights,
                                  const struct isa *isa, struct model **model, struct error *err);

/* Allocates the weights' memory, shares it among the threads' NUMA nodes, fills it with
 * loader_fill, refuses gaps in the files, and sets the layers' fingerprints and ETags. After a
 * failure the model can only be destroyed. */
MUST_CHECK enum status model_load(struct model *model, unsigned threads, load_progress *progress,
                                  void *context, struct error *err);

/* Frees the model and its weights, but not its checkpoint. model may be NULL. */
void model_destroy(struct model *model);

/* The layer with this index in the checkpoint, or NULL if it was not chosen. */
const struct layer *model_layer(const struct model *model, unsigned index);
