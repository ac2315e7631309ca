/* pattern.h - recognizes the nodes of a ggml graph that moed can run as one call.
 *
 * llama.cpp writes a block of routed experts as these nodes, in this order:
 *
 *     gate   MUL_MAT_ID  [scale]  [ADD_ID]     absent from an ungated block; or one product for
 *     up     MUL_MAT_ID  [scale]  [ADD_ID]     both, and then a VIEW of each half
 *            GLU                               SILU, GELU or RELU [SQR] in an ungated block
 *     down   MUL_MAT_ID  [scale]  [ADD_ID]     a block may end here, with each expert's output
 *            MUL                               by the routing weights
 *            k VIEWs, and k - 1 ADDs
 *
 * where [scale] is RESHAPE, REPEAT, GET_ROWS and MUL. A dense block, or a shared expert, is the
 * same up to down, with MUL_MAT for its products.
 */
#pragma once

#include "experts/moed.h"
#include "ggml.h"

/* scales * product + biases. Either of those may be NULL, and both are constant. */
struct linear {
    const struct ggml_tensor *product, *scales, *biases;
};

struct block {
    /* Without a gate, the gate's product is NULL. If one tensor holds gate and up, both entries are
     * the same. */
    struct linear linears[MOED_PROJECTION_COUNT];
    struct moed_activation activation;
    const struct ggml_tensor *routing_weights; /* NULL if the experts' outputs are not summed */
    const struct ggml_tensor *output;          /* the block's last node */
    int node_count;
};

/* Whether a node is a MUL_MAT or MUL_MAT_ID in a layout that the plugin can run, wherever its
 * matrices, src[0], lie. */
bool is_product(const struct ggml_tensor *node);

/* Whether a node is a later step of a block whose products are the plugin's. The scheduler asks
 * about one node at a time, so the rest of the block may yet turn out not to fit. */
bool continues_block(const struct ggml_tensor *node);

/* Finds the longest block that begins with a graph's node number first, and none of whose
 * intermediate results is needed by anything else. Fills in *block, or returns false if there is
 * none. */
bool find_block(const struct ggml_cgraph *graph, int first, struct block *block);
