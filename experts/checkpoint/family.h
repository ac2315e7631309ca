/* family.h - a model family as data: which keys hold its figures, and their defaults. */
#pragma once

#include "experts/checkpoint/model_config.h"

/* A field that a row leaves out means that the family has no such thing. */
struct family {
    const char *types; /* model types or GGUF architectures, separated by spaces */
    unsigned traits;

    struct setting experts, top_k; /* without experts, the family is dense */
    struct setting d_hidden;       /* if left out, WIDTH_AS_STORED */
    struct setting d_shared;       /* the shared expert's width, */
    struct setting shared_count;   /* or that as a multiple of d_hidden */

    const char *score_key;
    enum score score; /* the default */
    unsigned group_best;
    float epsilon;
    struct setting normalize, scale, jitter, groups, top_groups;

    const char *activation_key, *activation; /* the default; SiLU if left out */
    struct setting beta, limit; /* the limit may be a list, with a number for each layer */
    float up_offset;

    /* If the flag is true, these traits are added. */
    struct setting flag;
    unsigned flag_traits;

    /* Which layers have experts: as kind_list says of each, or else the indexes in moe_list, or
     * else those on the beat that are neither before first_moe nor in dense_list. A moe_step of 3
     * beats on layers 2, 5, 8 and so on, and a moe_period of 3 on layers 0, 3, 6. */
    const char *kind_list, *moe_list, *dense_list;
    struct setting first_moe, moe_step, moe_period;

    /* Keys of known_keys.c that another key of this family can switch off, so that they may
     * rightly disagree with the block. */
    const char *overridden;

    /* For the rare rule that the fields above cannot say. */
    void (*amend)(struct reader *r, struct model_config *config);
};

/* Each ends with a row that has no types. Where two rows have the same type, the second is for its
 * models without experts. */
extern const struct family config_families[], gguf_families[];

/* Sets b's activation function from the name, as transformers spells it, that key holds. */
void read_activation_name(struct reader *r, const char *key, const char *fallback,
                          struct model_config *config);

/* Numbers a decoder's layers after b's, as many as count_key says, or else equally many. */
void add_decoder(struct reader *r, const char *count_key, struct model_config *config);

/* Reads the hand-written description of docs/blocks.md. */
void read_description(struct reader *r, struct model_config *config);
