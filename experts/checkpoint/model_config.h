/* model_config.h - what a config.json, or a GGUF's metadata, says of the feed-forward blocks. */
#pragma once

#include "experts/checkpoint/reader.h"
#include "experts/moed.h"
#include "router/router.h"

enum { MAX_SCALE_BLOCKS = 8 };

/* A token id in JSON is read as a float, which holds whole numbers up to this exactly. */
enum { MAX_VOCAB_SIZE = 1 << 24 };

/* Stands for a width that the config does not give, and that is taken from the tensors. */
#define WIDTH_AS_STORED SIZE_MAX

/* The ways in which families' blocks differ, as bits of model_config.traits. */
enum trait {
    TRAIT_DENSE = 1 << 0, /* one expert, and no router */
    TRAIT_UNGATED = 1 << 1,
    TRAIT_ROUTER_BIAS = 1 << 2,
    TRAIT_SELECTION_BIAS = 1 << 3,
    TRAIT_EXPERT_BIAS = 1 << 4,
    TRAIT_SHARED_BIAS = 1 << 5,
    TRAIT_BIAS_AS_STORED = 1 << 6, /* experts have biases if the tensors are there */
    TRAIT_SHARED_GATE = 1 << 7,    /* a sigmoid gate weights the shared expert's output */
    TRAIT_SCALES_INPUT = 1 << 8,   /* routing weights multiply an expert's input */

    /* How experts are stored when they are stacked in one tensor. Names and shapes cannot tell. */
    TRAIT_TRANSPOSED = 1 << 9,        /* [expert][input][output] */
    TRAIT_MAYBE_TRANSPOSED = 1 << 10, /* transposed or not, as the shapes show */
    TRAIT_INTERLEAVED = 1 << 11,      /* gate and up alternate, rather than gate coming first */
    TRAIT_NEVER_FUSED = 1 << 12,      /* a fused gate and up is in a layout that moed refuses */

    /* The GGUF names no scoring function, so softmax is assumed. A selection bias would show that
     * assumption to be wrong, and is refused. */
    TRAIT_SCORE_ASSUMED = 1 << 13,

    TRAIT_SCALE_AS_STORED = 1 << 14, /* a GGUF's NAME.scale multiplies the product of NAME.weight */
    TRAIT_UNKNOWN = 1 << 15,         /* no family has the GGUF's architecture */
    TRAIT_EXPERTS_ONLY = 1 << 16,    /* see gguf_experts.h */

    TRAIT_SELECTION_BIAS_AS_STORED = 1 << 17, /* there is one if the tensor is there */
    TRAIT_LAYERS_AS_STORED = 1 << 18,         /* a GGUF's tensors tell which layers have experts */
    TRAIT_AVERAGES_SHARED = 1 << 19,          /* the sum of routed and shared experts is halved */

    /* Gemma 4's block. It stands beside a dense one, which is not served, and its router has a norm
     * and an input of its own. A shared expert's gate would read that input too, so no family may
     * have TRAIT_SHARED_GATE with this. */
    TRAIT_BESIDE_DENSE = 1 << 20,
};

/* The size of a rectangle of quantized weights that share one scale. */
struct scale_block {
    size_t rows, cols;
};

/* The settings in which a model's layers may differ. */
struct layer_config {
    unsigned experts, top_k; /* these three are 0 where they are the model's */
    size_t d_hidden;
    float limit, shared_limit; /* the clamps of the routed and the shared experts, or 0 for none */
    bool by_token_id;          /* a table gives each token's experts */
};

/* Whose layout a tensor named qweight has. The tensors themselves cannot tell. */
enum qweight_layout {
    QWEIGHT_UNSTATED,
    QWEIGHT_AWQ,
    QWEIGHT_GPTQ, /* its zero points are stored less 1 */
    QWEIGHT_GPTQ_V2,
};

struct model_config {
    const char *model_type; /* borrowed from the JSON */
    unsigned traits;
    size_t d_model, d_hidden, d_shared; /* d_shared is 0 if no expert is shared */
    size_t d_latent;   /* the routed experts' inputs and outputs; 0 means d_model */
    size_t vocab_size; /* only for drawing a random table of experts */
    float router_norm_epsilon;
    struct routing_rule rule; /* with the most experts and the largest top_k of any layer */
    struct moed_activation activation; /* without its limit: see model_config_activation */

    unsigned layers;
    unsigned encoder_layers;        /* if not 0, the decoder's layers are numbered after these */
    bool servable[MOED_MAX_LAYERS]; /* the layers with experts; all, in a dense model */
    struct layer_config by_layer[MOED_MAX_LAYERS];

    struct scale_block scale_blocks[MAX_SCALE_BLOCKS]; /* the sizes that the config names */
    size_t scale_block_count;
    enum qweight_layout qweight_layout;
    bool in_order; /* the config says that no g_idx reorders the inputs */
};

/* The activation of a layer's routed experts, or of its shared one, with that layer's clamp. */
static inline struct moed_activation model_config_activation(const struct model_config *config,
                                                             unsigned layer, bool shared)
{
    struct moed_activation activation = config->activation;

    activation.limit =
        shared ? config->by_layer[layer].shared_limit : config->by_layer[layer].limit;
    return activation;
}

/* A layer's routing rule, with its own number of experts and its own top_k. */
static inline struct routing_rule model_config_rule(const struct model_config *config,
                                                    unsigned layer)
{
    const struct layer_config *own = &config->by_layer[layer];
    struct routing_rule rule = config->rule;

    rule.experts = own->experts ? own->experts : rule.experts;
    rule.top_k = own->top_k ? own->top_k : rule.top_k;
    return rule;
}

/* The width of a layer's routed experts, or WIDTH_AS_STORED. */
static inline size_t model_config_d_hidden(const struct model_config *config, unsigned layer)
{
    return config->by_layer[layer].d_hidden ? config->by_layer[layer].d_hidden : config->d_hidden;
}

/* Fills config from a parsed config.json, of a known family or hand-written. path is for messages.
 * The quantization settings are read and checked only if with_weights is set. */
MUST_CHECK enum status model_config_from_json(const char *path, json_t *json, bool with_weights,
                                              struct model_config *config, struct error *err);

/* Fills config from the metadata of a GGUF that has passed gguf_check_content, leaving out the
 * layers for multi-token prediction. Fails for an unknown architecture. Even after a failure,
 * config has its model_type, and its family's traits or else TRAIT_UNKNOWN. */
MUST_CHECK enum status model_config_from_gguf(const char *path, json_t *metadata,
                                              struct model_config *config, struct error *err);
