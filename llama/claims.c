#include "llama/claims.h"

#include "ggml-impl.h"
#include "llama/buffer.h"
#include "llama/pattern.h"
#include "llama/settings.h"

/* One token's hidden state has at most so many values, in all but the widest models. */
enum { SMALL_VALUES = 8192 };

bool is_small(const struct ggml_tensor *node)
{
    switch (node->op) {
    case GGML_OP_ADD:
    case GGML_OP_ARGSORT:
    case GGML_OP_CLAMP:
    case GGML_OP_DIV:
    case GGML_OP_GET_ROWS:
    case GGML_OP_MUL:
    case GGML_OP_NORM:
    case GGML_OP_RMS_NORM:
    case GGML_OP_ROPE:
    case GGML_OP_SCALE:
    case GGML_OP_SOFT_MAX:
    case GGML_OP_UNARY:
        return ggml_nelements(node) <= SMALL_VALUES;
    case GGML_OP_SET_ROWS: /* its result is the whole of the tensor that it writes to */
    case GGML_OP_SUM_ROWS:
        return ggml_nelements(node->src[0]) <= SMALL_VALUES;
    default:
        return false;
    }
}

/* Whether ggml has a GPU, discrete or integrated. The scheduler lets a claim spread to the next
 * node, so beside a GPU, claiming small nodes would draw them off that GPU. */
static bool has_gpu(void)
{
    return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) ||
           ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU);
}

/* Whether moed's kernels can take a product whose matrices are not in the plugin's buffer. */
static bool can_pack_on_the_spot(const struct ggml_tensor *product)
{
    const struct moed_tensor shape = as_moed_tensor(product->src[0], NULL);

    return !in_weights_buffer(product->src[0]) && moed_packed_bytes(&shape, plugin_settings.isa);
}

bool is_for_moed(const struct ggml_tensor *node)
{
    return is_product(node) && (weight_of(node->src[0]) || can_pack_on_the_spot(node));
}

/* Whether to ask for a product: its matrices are in the plugin's buffer, or they have no buffer,
 * are no input, and can be packed on the spot. A model's weights and caches always have a buffer,
 * so the second kind comes from ggml's own tests of a backend. */
static bool claims_product(const struct ggml_tensor *product)
{
    const struct ggml_tensor *matrices = product->src[0];

    return in_weights_buffer(matrices) ||
           (!matrices->buffer && !(matrices->flags & GGML_TENSOR_FLAG_INPUT) &&
            can_pack_on_the_spot(product));
}

bool claims_node(const struct ggml_tensor *node)
{
    /* Given a node that reads the plugin's buffer, ggml would copy that tensor for every batch. */
    bool reads_buffer = false;

    if (ggml_op_is_empty(node->op))
        return true;
    if (is_product(node))
        return claims_product(node);
    for (int i = 0; i < GGML_MAX_SRC && node->src[i]; i++) {
        if (weight_of(node->src[i]))
            return false;
        reads_buffer |= in_weights_buffer(node->src[i]);
    }
    return reads_buffer || continues_block(node) || (is_small(node) && !has_gpu());
}
