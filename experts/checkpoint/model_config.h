/* model_config.h - what a model's configuration says of its feed-forward blocks. */
#pragma once

#include "experts/checkpoint/reader.h"
#include "experts/moed.h"
#include "router/router.h"

enum { MAX_SCALE_BLOCKS = 8 };

/* A width that only the tensors can tell. */
#define WIDTH_AS_STORED SIZE_MAX

enum trait {
    TRAIT_DENSE = 1 << 0, /* one expert, and no router */
    TRAIT_UNGATED = 1 << 1,
    TRAIT_ROUTER_BIAS = 1 << 2,
    TRAIT_SELECTION_BIAS = 1 << 3,
    TRAIT_EXPERT_BIAS = 1 << 4,
    TRAIT_SHARED_BIAS = 1 << 5,
    TRAIT_BIAS_AS_STORED = 1 << 6, /* experts have biases if the tensors are there */
    TRAIT_SHARED_GATE = 1 << 7,
    TRAIT_SCALES_INPUT = 1 << 8,

    /* How experts lie that are stacked in one tensor. Their names and shapes cannot tell. */
    TRAIT_TRANSPOSED = 1 << 9,        /* [expert][input][output] */
    TRAIT_MAYBE_TRANSPOSED = 1 << 10, /* either way, so the shapes must tell */
    TRAIT_INTERLEAVED = 1 << 11,      /* gate and up alternate, rather than gate coming first */
    TRAIT_NEVER_FUSED = 1 << 12, /* gate and up in one tensor are in a layout that moed lacks */

    /* A GGUF names no scoring function, so it is softmax, unless a selection bias belies that. */
    TRAIT_SCORE_ASSUMED = 1 << 13,

    TRAIT_SCALE_AS_STORED = 1 << 14, /* a GGUF's NAME.scale multiplies the product of NAME.weight */
    TRAIT_UNKNOWN = 1 << 15,         /* no family has the GGUF's architecture */
    TRAIT_EXPERTS_ONLY = 1 << 16,    /* see gguf_experts.h */
};

/* The weights that share a scale. */
struct scale_block {
    size_t rows, cols;
};

struct model_config {
    const char *model_type; /* borrowed from the JSON */
    unsigned traits;
    size_t d_model, d_hidden, d_shared; /* d_shared is 0 if no expert is shared */
    struct routing_rule rule;
    struct moed_activation activation; /* without its limit: see model_config_activation */

    unsigned layers;
    unsigned encoder_layers; /* if not 0, the decoder's layers are numbered after these */
    bool servable[MOED_MAX_LAYERS];
    float limits[MOED_MAX_LAYERS]; /* each layer's clamp, or 0 for none */

    struct scale_block
        scale_blocks[MAX_SCALE_BLOCKS]; /* those that the quantization settings name */
    size_t scale_block_count;
};

/* The activation of a layer's experts, routed and shared. */
struct moed_activation model_config_activation(const struct model_config *config, unsigned layer);

/* Reads a config.json, of a known family or hand-written. Unless the weights will be read, how
 * they are quantized is of no concern. */
MUST_CHECK enum status model_config_from_json(const char *path, json_t *json, bool with_weights,
                                              struct model_config *config, struct error *err);

/* Reads the metadata of a GGUF that has passed that check. After a failure, b still has the model
 * type and its family's traits, or else TRAIT_UNKNOWN. */
MUST_CHECK enum status model_config_from_gguf(const char *path, json_t *metadata,
                                              struct model_config *config, struct error *err);
