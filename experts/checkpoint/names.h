/* names.h - what checkpoints call the tensors of a feed-forward block.
 *
 * A name means the same in every family, so all families share one list of names, and each layer is
 * read by the names that it turns out to use. That covers both the layout in which a model was
 * published and the layout in which transformers saves it.
 *
 * Names are given as patterns. In a pattern, @ stands for the block's name and # for an expert's
 * number. So in layer 3, "@experts.#.w1.weight" may stand for "layers.3.mlp.experts.7.w1.weight".
 * That is a key of the catalog, so it lacks wrappers such as "model.".
 */
#pragma once

#include "experts/checkpoint/catalog.h"
#include "experts/checkpoint/model_config.h"

#define MERGE_ADAPTER \
    "merge the adapter into its base model, as PEFT's merge_and_unload does, and serve the result"

enum { MAX_NAME = 160 }; /* bytes in the longest name that moed looks for */

struct name {
    char text[MAX_NAME];
};

/* The prefixes that the names of one layer's feed-forward tensors have. */
struct scope {
    struct catalog *catalog;
    struct name layer; /* such as "layers.3." */
    const char *block; /* such as "mlp." */

    /* The patterns with which the names of all the block's tensors begin, and then NULL. */
    const char *const *patterns;
};

/* The patterns of one expert's three matrices. If gate and up are equal, one tensor holds both. */
struct spelling {
    const char *gate, *up, *down;
    bool interleaved; /* the rows of gate and up alternate in that tensor */
};

enum expert_kind { EXPERT_ROUTED, EXPERT_SHARED, EXPERT_DENSE };
enum block_role {
    ROLE_ROUTER,
    ROLE_SELECTION_BIAS,
    ROLE_SHARED_GATE,
    ROLE_TOKEN_EXPERTS,
    ROLE_ROUTER_NORM,
    ROLE_WEIGHT_FACTORS,
    ROLE_LATENT_IN,
    ROLE_LATENT_OUT,
};

/* Finds the prefixes of a layer's feed-forward block. Fails if the layer has no such block, or if
 * the block was saved with an adapter that is not merged. */
MUST_CHECK enum status scope_find(struct catalog *c, const struct model_config *config,
                                  unsigned layer, struct scope *scope, struct error *err);

/* The first tensor of a layer's feed-forward block, or NULL if the catalog has none. */
const struct tensor *first_in_block(struct catalog *c, const struct model_config *config,
                                    unsigned layer);

/* The spelling for this kind of expert of which the scope has the most tensors. If a tensor is
 * missing, the error can then name it as the checkpoint would. Without gated, gates are not
 * counted, and a fused spelling is never chosen. */
const struct spelling *scope_spelling(const struct scope *scope, enum expert_kind kind, bool gated);

/* Sets *name to the scope's tensor with this role. Fails, listing the names tried, if absent. */
MUST_CHECK enum status scope_role(const struct scope *scope, enum block_role role,
                                  struct name *name, struct error *err);

/* Fails if the block has a tensor that has not been used, and that could change its result. */
MUST_CHECK enum status scope_refuse_leftovers(const struct scope *scope, struct error *err);

/* The name that a pattern stands for in this scope, with expert in place of #. */
struct name scope_name(const struct scope *scope, const char *pattern, unsigned expert);

/* The two strings joined, and cut to fit a name. */
struct name name_join(const char *first, const char *second);

/* The name of a tensor that goes with a matrix. With the word "bias", "up.weight" gives "up.bias",
 * and "up_proj" gives "up_proj_bias". */
struct name sibling_name(const char *matrix, const char *word);

/* The name of a matrix's bias. */
struct name bias_name(const char *matrix);

/* The name of the GGUF tensor that holds the factor for a matrix's product. */
struct name scale_name(const char *matrix);
