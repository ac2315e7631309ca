/* family.h - a model family as data: which config keys hold its settings, and their defaults. */
#pragma once

#include "experts/checkpoint/model_config.h"

/* A field that a row leaves out means that the family has no such thing. */
struct family {
    const char *types; /* model types or GGUF architectures, separated by spaces */
    unsigned traits;

    /* The first three may be lists, with a number for each layer. */
    struct setting experts, top_k; /* without experts, the family is dense */
    struct setting d_hidden;       /* if left out, WIDTH_AS_STORED */
    struct setting d_shared;       /* the shared expert's width */
    struct setting shared_count;   /* if not 0, replaces d_shared with this many d_hidden */
    struct setting d_latent;       /* if not 0, the width of the routed experts' tokens */
    const char *enabled_by;        /* NULL, or a flag without which the model has no experts */

    /* The routing rule, as in router.h. */
    const char *score_key;
    enum score score; /* if score_key is absent */
    unsigned group_best;
    float epsilon;
    bool biases_logits;
    struct setting normalize, scale, jitter, groups, top_groups;

    const char *activation_key, *activation; /* the key, and its default; SiLU if left out */
    struct setting beta, limit;  /* the limit may be a list, with a number for each layer */
    struct setting shared_limit; /* the shared expert's; if left out, limit */
    bool limits_after;
    struct setting gate_soft_cap, up_soft_cap;
    float up_offset;

    /* If the config's value for flag is true, flag_traits are added to traits. */
    struct setting flag;
    unsigned flag_traits;

    /* Which layers have experts. The first of these that applies decides:
     *
     *     kind_list   a key whose value has an entry for each layer, such as "sparse" or "dense"
     *     moe_list    a key that lists the indexes of the layers with experts
     *     otherwise   every layer from first_moe on that is not in dense_list, thinned out by
     *                 moe_step (3 keeps layers 2, 5, 8, ...) or moe_period (3 keeps 0, 3, 6, ...)
     */
    const char *kind_list, *moe_list, *dense_list;
    struct setting first_moe, moe_step, moe_period;

    /* Keys that known_keys.c must not check, because another key of this family can switch them
     * off. They may then rightly disagree with the block. */
    const char *overridden;

    /* NULL, or a function that adjusts the config last, for a rule that no field can express. */
    void (*amend)(struct reader *r, struct model_config *config);
};

/* The families of config.json files, and of GGUF files. Each table ends with a row that has no
 * types. Where two rows have the same type, the second is for that type's dense models. */
extern const struct family config_families[], gguf_families[];

/* Sets config's activation function from the name that key holds, or from fallback if the key is
 * absent. Names are spelled as in transformers, and an unknown one is refused. */
void read_activation_name(struct reader *r, const char *key, const char *fallback,
                          struct model_config *config);

/* Makes config's layers the encoder's, and adds a decoder's layers after them: as many as count_key
 * says, or as many as the encoder has. All the added layers are servable. */
void add_decoder(struct reader *r, const char *count_key, struct model_config *config);

/* Makes the first layers route by token id: as many as the setting says. */
void read_hash_layers(struct reader *r, struct setting count, struct model_config *config);

/* Fills config from the hand-written description of docs/blocks.md, and refuses unknown keys. Every
 * layer is servable, and a block of one expert is dense. */
void read_description(struct reader *r, struct model_config *config);
