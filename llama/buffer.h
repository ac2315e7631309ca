/* buffer.h - the ggml buffer type that holds the weights which the plugin has taken.
 *
 * A tensor is packed into its own place in the buffer as llama.cpp sets it, so there is one copy of
 * it. Any other tensor that lands here, such as a LoRA adapter's, keeps its bytes.
 */
#pragma once

#include "ggml-backend-impl.h"
#include "llama/intake.h"

struct block_weights;

/* What has become of a tensor that no longer has its bytes. It lasts as long as the buffer. */
struct weight {
    struct moed_matrices *matrices; /* NULL if the daemon has them */
    bool may_begin_block;           /* it is a gate or an up projection, by its name */

    /* If the daemon has them: which they are, and moed_fingerprint of each projection. */
    struct expert_role role;
    uint64_t fingerprints[MOED_PROJECTION_COUNT];

    /* Of a down projection, once its block has run: see block_weights.h. */
    _Atomic(struct block_weights *) block;

    ggml_backend_buffer_t buffer;
    struct weight *next; /* in the list of all weights */
};

/* Its device is for the plugin's entry point to fill in. */
extern struct ggml_backend_buffer_type weights_buffer_type;

/* Whether a tensor, or the tensor that it is a view of, lies in a buffer of the plugin's. */
static inline bool in_weights_buffer(const struct ggml_tensor *tensor)
{
    const struct ggml_tensor *owner = tensor->view_src ? tensor->view_src : tensor;

    return owner->buffer && owner->buffer->buft == &weights_buffer_type;
}

/* The weight that the plugin has made of a tensor, or NULL if the tensor still has its bytes. A
 * view has the weight of the tensor that it looks into. */
static inline struct weight *weight_of(const struct ggml_tensor *tensor)
{
    return in_weights_buffer(tensor) ? (tensor->view_src ? tensor->view_src : tensor)->extra : NULL;
}

/* A contiguous tensor in the engine's terms. The result points into it for the name. */
static inline struct moed_tensor as_moed_tensor(const struct ggml_tensor *tensor, const void *data)
{
    return (struct moed_tensor){
        .name = tensor->name,
        .type = ggml_type_name(tensor->type),
        .count = (size_t)(tensor->ne[2] * tensor->ne[3]),
        .rows = (size_t)tensor->ne[1],
        .cols = (size_t)tensor->ne[0],
        .data = data,
    };
}

/* Calls visit with each weight of every loaded model, until it returns false. */
void weights_visit(bool (*visit)(void *context, const struct weight *weight), void *context);
