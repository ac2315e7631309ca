/* checkpoint.h - where a model's files hold each matrix, found from their headers alone.
 *
 * Every family and file format is described by these same structs. They mirror those of
 * experts/run/layer.h, which hold the weights once they are loaded. Whatever a layer lacks, such as
 * a gate or a bias, has 0 rows.
 */
#pragma once

#include "base/error.h"
#include "experts/moed.h"
#include "experts/storage/stored.h"
#include "router/router.h"

struct stored_projection {
    struct stored matrix, bias;
    struct stored scale; /* a vector of one value, which multiplies the product */
};

struct stored_expert {
    struct stored_projection gate, up, down;
    struct moed_activation activation;
};

struct stored_layer {
    unsigned index;
    struct routing_rule rule;
    bool top_k_unknown; /* the GGUF does not give top_k, so rule.top_k is 1 */
    struct stored_projection router;
    struct stored selection_bias;
    struct stored weight_factors, token_experts, router_norm;
    float router_norm_epsilon;
    bool weights_scale_input, averages_shared;
    struct stored_projection latent_in, latent_out;
    struct stored_expert *experts; /* [rule.experts] */
    struct stored_expert shared;
    struct stored_projection shared_gate;
};

struct checkpoint {
    const char *name, *model_type; /* valid UTF-8 */
    const char *experts_only;      /* NULL, or why only the routed experts are served */
    size_t d_model;                /* the model's; experts-only layers may work at another width */
    bool random_weights;
    struct stored_layer *layers; /* those asked for, by ascending index; at least one */
    size_t layer_count;
    unsigned *servable; /* the indexes of all the layers that could have been asked for */
    size_t servable_count;
    const char *config_path, *index_path; /* files that any choice of layers needs, or NULL */
    size_t open_files;                    /* the file descriptors that the checkpoint holds */
};

struct checkpoint_options {
    const char *model;  /* a folder, a config or .gguf file, preset:NAME, or NULL for the demo */
    const char *layers; /* such as "0-15,31"; NULL for the default */
    bool random_weights;
};

/* Reads and checks the config and the headers, and locates the chosen layers' weights without
 * reading them. A GGUF whose whole block moed cannot serve is opened as experts-only. The
 * checkpoint keeps its weights files open, and owns every string and array that can be reached from
 * it. */
MUST_CHECK enum status checkpoint_open(const struct checkpoint_options *options,
                                       struct checkpoint **checkpoint, struct error *err);

/* Closes the checkpoint's files, and frees it with all that it owns. checkpoint may be NULL. */
void checkpoint_close(struct checkpoint *checkpoint);

/* Fails, naming the file, if any file has changed in size or times since checkpoint_open read it.
 * Call it after loading: weights from a file that was being written may mix two models. */
MUST_CHECK enum status checkpoint_check_unchanged(const struct checkpoint *checkpoint,
                                                  struct error *err);
