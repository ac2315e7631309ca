/* names.h - what checkpoints call the parts of a feed-forward block.
 *
 * A name means the same in every family, so all families share one vocabulary, and each layer is
 * read by the names that it is found to use. That covers both the layout in which a model was
 * published and the one in which transformers holds it.
 *
 * In a pattern, @ stands for the block's name and # for an expert's number. Names are the
 * catalog's keys, so they lack wrappers such as "model.".
 */
#pragma once

#include "experts/checkpoint/catalog.h"
#include "experts/checkpoint/model_config.h"

#define MERGE_ADAPTER \
    "merge the adapter into its base model, as PEFT's merge_and_unload does, and serve the result"

enum { MAX_NAME = 160 }; /* of the tensor names that moed looks for */

struct name {
    char text[MAX_NAME];
};

/* Where one layer's tensors are. */
struct scope {
    struct catalog *catalog;
    struct name layer; /* such as "layers.3." */
    const char *block; /* such as "mlp." */
};

/* The patterns of one expert's matrices. If gate and up are equal, one tensor holds both. */
struct spelling {
    const char *gate, *up, *down;
};

enum expert_kind { EXPERT_ROUTED, EXPERT_SHARED, EXPERT_DENSE };
enum block_role { ROLE_ROUTER, ROLE_SELECTION_BIAS, ROLE_SHARED_GATE };

MUST_CHECK enum status scope_find(struct catalog *c, const struct model_config *config,
                                  unsigned layer, struct scope *scope, struct error *err);

/* Any tensor of a layer's feed-forward block, or NULL. */
const struct tensor *first_in_block(struct catalog *c, const struct model_config *config,
                                    unsigned layer);

/* The spelling that the scope has most of, so that what is missing gets its proper name. */
const struct spelling *scope_spelling(const struct scope *scope, enum expert_kind kind, bool gated);

MUST_CHECK enum status scope_role(const struct scope *scope, enum block_role role,
                                  struct name *name, struct error *err);

/* Fails if the block has a tensor that has not been used, and that could matter. */
MUST_CHECK enum status scope_refuse_leftovers(const struct scope *scope, struct error *err);

struct name scope_name(const struct scope *scope, const char *pattern, unsigned expert);

struct name name_join(const char *first, const char *second);

/* The name of a matrix's bias. */
struct name bias_name(const char *matrix);

/* The name of the factor on a GGUF matrix's product. */
struct name scale_name(const char *matrix);
