/* Each match_ function tells whether a node is the last of some stage of a block. It goes back
 * through the node's sources, and lists the stage's nodes in the order in which a graph has them.
 */
#include "llama/pattern.h"

#include "base/text.h"
#include "ggml-impl.h"
#include "llama/buffer.h"

/* A sum over more experts than this is left to ggml. The rest of a block has at most 21 nodes. */
enum { MAX_SUMMED = 64, MAX_NODES = 2 * MAX_SUMMED + 21 };

struct match {
    struct block block;
    struct member {
        const struct ggml_tensor *node;
        int uses; /* by other nodes of the block */
    } members[MAX_NODES];
};

/* Appends a node to the match's members, with one use. It returns true, so that it can end a chain
 * of conditions. */
static bool list(struct match *match, const struct ggml_tensor *node)
{
    match->members[match->block.node_count++] = (struct member){node, 1};
    return true;
}

/* Sets how many of the block's nodes use the member that was listed last. */
static void set_uses_of_last(struct match *match, int uses)
{
    match->members[match->block.node_count - 1].uses = uses;
}

/* Products ------------------------------------------------------------------------------------- */

bool is_product(const struct ggml_tensor *node)
{
    const struct ggml_tensor *matrices = node->src[0], *x = node->src[1], *ids = node->src[2];

    if (node->op != GGML_OP_MUL_MAT && node->op != GGML_OP_MUL_MAT_ID)
        return false;
    return matrices->op == GGML_OP_NONE && ggml_is_contiguous(matrices) && matrices->ne[3] == 1 &&
           x->type == GGML_TYPE_F32 && node->type == GGML_TYPE_F32 &&
           (!ids || x->ne[1] == 1 || x->ne[1] == ids->ne[0]);
}

/* Whether a tensor is one of a model's own, with so many floats, that this process can read. */
static bool is_constant(const struct ggml_tensor *tensor, int64_t floats)
{
    return tensor->op == GGML_OP_NONE && tensor->type == GGML_TYPE_F32 && tensor->buffer &&
           tensor->buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
           ggml_backend_buffer_is_host(tensor->buffer) && ggml_nelements(tensor) == floats;
}

/* The experts' scales, if this REPEAT node makes a copy of them for each token; or else NULL. */
static const struct ggml_tensor *repeated_scales(const struct ggml_tensor *node)
{
    if (node->op != GGML_OP_REPEAT || node->ne[0] != 1 || node->src[0]->op != GGML_OP_RESHAPE)
        return NULL;
    const struct ggml_tensor *scales = node->src[0]->src[0];
    return is_constant(scales, node->ne[1]) && ends_with(scales->name, "_exps.scale") ? scales
                                                                                      : NULL;
}

/* The experts' scales, if this GET_ROWS node picks those of each token's experts from
 * repeated_scales' copies; or else NULL. */
static const struct ggml_tensor *picked_scales(const struct ggml_tensor *node)
{
    return node->op == GGML_OP_GET_ROWS ? repeated_scales(node->src[0]) : NULL;
}

/* Matches a product of matrices in the plugin's buffer, followed by the experts' scales and biases
 * if it has them, and fills in *linear. A MUL_MAT of several matrices does not match. */
static bool match_linear(struct match *match, const struct ggml_tensor *node, struct linear *linear)
{
    const struct ggml_tensor *add = node->op == GGML_OP_ADD_ID ? node : NULL;
    const struct ggml_tensor *scaled = add ? add->src[0] : node;
    const struct ggml_tensor *scales =
        scaled->op == GGML_OP_MUL ? picked_scales(scaled->src[1]) : NULL;
    const struct ggml_tensor *product = scales ? scaled->src[0] : scaled;

    if (!is_product(product) || !in_weights_buffer(product->src[0]))
        return false;
    const struct ggml_tensor *ids = product->src[2];
    const int64_t experts = product->src[0]->ne[2];
    if (!ids && experts > 1) /* a matrix for each attention head */
        return false;
    *linear = (struct linear){product, scales, add ? add->src[1] : NULL};
    list(match, product);

    if (scales) {
        const struct ggml_tensor *pick = scaled->src[1], *repeat = pick->src[0];
        if (pick->src[1] != ids || repeat->ne[1] != experts)
            return false;
        list(match, repeat->src[0]);
        list(match, repeat);
        list(match, pick);
        list(match, scaled);
    }
    return !add || (add->src[2] == ids && is_constant(add->src[1], product->ne[0] * experts) &&
                    list(match, add));
}

/* Activations ---------------------------------------------------------------------------------- */

/* Translates a GLU node's function and parameters into *activation. Returns false for a function
 * that the engine lacks, or a clamp whose limit is not above 0. */
static bool read_gated_activation(const struct ggml_tensor *glu, struct moed_activation *activation)
{
    const float alpha = ggml_get_op_params_f32(glu, 2), limit = ggml_get_op_params_f32(glu, 3);

    *activation = (struct moed_activation){.function = MOED_SWISH, .beta = 1};
    switch (ggml_get_op_params_i32(glu, 0)) {
    case GGML_GLU_OP_SWIGLU:
        return true;
    case GGML_GLU_OP_SWIGLU_CLAMP:
        activation->limit = limit;
        return limit > 0;
    case GGML_GLU_OP_SWIGLU_OAI:
        *activation = (struct moed_activation){MOED_SWISH, alpha, limit, .up_offset = 1};
        return limit > 0;
    case GGML_GLU_OP_GEGLU:
        activation->function = MOED_GELU_TANH;
        return true;
    case GGML_GLU_OP_GEGLU_ERF:
        activation->function = MOED_GELU;
        return true;
    case GGML_GLU_OP_REGLU:
        activation->function = MOED_RELU;
        return true;
    default:
        return false;
    }
}

/* Translates a UNARY node's SILU, GELU or RELU into *function. Returns false for any other. */
static bool read_plain_activation(const struct ggml_tensor *unary, enum moed_function *function)
{
    switch (ggml_get_op_params_i32(unary, 0)) {
    case GGML_UNARY_OP_SILU:
        *function = MOED_SWISH;
        return true;
    case GGML_UNARY_OP_GELU:
        *function = MOED_GELU_TANH;
        return true;
    case GGML_UNARY_OP_RELU:
        *function = MOED_RELU;
        return true;
    default:
        return false;
    }
}

/* Whether a node is a view of the first (0) or the second (1) half of each row of another. */
static bool is_half(const struct ggml_tensor *view, const struct ggml_tensor *whole, size_t half)
{
    return view->op == GGML_OP_VIEW && view->src[0] == whole && 2 * view->ne[0] == whole->ne[0] &&
           view->view_offs == half * whole->nb[1] / 2 && view->nb[1] == whole->nb[1] &&
           view->nb[2] == whole->nb[2] && ggml_nrows(view) == ggml_nrows(whole);
}

/* Whether two products read the same tokens and the same expert ids. */
static bool same_inputs(const struct linear *a, const struct linear *b)
{
    return a->product->src[1] == b->product->src[1] && a->product->src[2] == b->product->src[2];
}

/* Matches a GLU of gate and up, which are two linears of the same inputs, or the two halves of one
 * linear. Sets the block's activation, gate and up. */
static bool match_gated(struct match *match, const struct ggml_tensor *glu)
{
    const struct ggml_tensor *gate = glu->src[0], *up = glu->src[1], *both = gate->src[0];
    struct linear *linears = match->block.linears;

    if (!up || !read_gated_activation(glu, &match->block.activation))
        return false;
    if (gate->op != GGML_OP_VIEW)
        return gate != up && match_linear(match, gate, &linears[MOED_GATE]) &&
               match_linear(match, up, &linears[MOED_UP]) &&
               same_inputs(&linears[MOED_GATE], &linears[MOED_UP]) && list(match, glu);

    if (!is_half(gate, both, 0) || !is_half(up, both, 1) ||
        !match_linear(match, both, &linears[MOED_UP]))
        return false;
    linears[MOED_GATE] = linears[MOED_UP];
    set_uses_of_last(match, 2);
    return list(match, gate) && list(match, up) && list(match, glu);
}

/* Matches up followed by SILU, GELU, RELU, or RELU and SQR. Sets the block's activation and up. */
static bool match_ungated(struct match *match, const struct ggml_tensor *node)
{
    const struct ggml_tensor *unary = node->op == GGML_OP_SQR ? node->src[0] : node;
    struct moed_activation *activation = &match->block.activation;

    *activation = (struct moed_activation){.beta = 1};
    if (unary->op != GGML_OP_UNARY || !read_plain_activation(unary, &activation->function) ||
        !match_linear(match, unary->src[0], &match->block.linears[MOED_UP]))
        return false;
    list(match, unary);
    if (node == unary)
        return true;
    if (activation->function != MOED_RELU)
        return false;
    activation->function = MOED_RELU_SQUARED;
    return list(match, node);
}

/* Matches a block as far as its activation: gated if the node is a GLU, and otherwise ungated. */
static bool match_hidden(struct match *match, const struct ggml_tensor *node)
{
    return node->op == GGML_OP_GLU ? match_gated(match, node) : match_ungated(match, node);
}

/* Outputs -------------------------------------------------------------------------------------- */

/* Empties the match, for another attempt, and returns it. */
static struct match *restart(struct match *match)
{
    match->block = (struct block){0};
    return match;
}

/* Matches a block as far as its down projection, which must use the same expert ids as up. Sets all
 * the block's linears and its activation. */
static bool match_down(struct match *match, const struct ggml_tensor *node)
{
    struct linear *linears = match->block.linears, down;

    /* The hidden values come first in the list, and only the product tells which they are. */
    return match_linear(match, node, &down) && match_hidden(restart(match), down.product->src[1]) &&
           down.product->src[2] == linears[MOED_UP].product->src[2] &&
           match_linear(match, node, &linears[MOED_DOWN]);
}

/* Matches a block of routed experts as far as the MUL by the routing weights, and sets the block's
 * routing_weights. Each of a token's experts must have the same input, for their outputs to be
 * summed in one call. */
static bool match_weighted(struct match *match, const struct ggml_tensor *node)
{
    const struct ggml_tensor *weights = node->src[1];

    if (node->op != GGML_OP_MUL || !match_down(match, node->src[0]))
        return false;
    const struct ggml_tensor *up = match->block.linears[MOED_UP].product;
    match->block.routing_weights = weights;
    return up->src[2] && up->src[1]->ne[1] == 1 && weights->type == GGML_TYPE_F32 &&
           weights->ne[0] == 1 && weights->ne[1] == node->ne[1] && weights->ne[2] == node->ne[2] &&
           list(match, node);
}

/* Whether a node is a view of each token's nth row in weighted, [tokens][top_k][d_model]. */
static bool is_nth_output(const struct ggml_tensor *view, const struct ggml_tensor *weighted, int n)
{
    return view->op == GGML_OP_VIEW && view->src[0] == weighted && view->ne[0] == weighted->ne[0] &&
           view->ne[1] == weighted->ne[2] && view->nb[1] == weighted->nb[2] &&
           view->view_offs == (size_t)n * weighted->nb[1];
}

/* Matches a block as far as the ADDs that sum each token's first few weighted outputs. Returns how
 * many outputs they sum, or 0 if there is no match. */
static int match_sum(struct match *match, const struct ggml_tensor *node)
{
    const struct ggml_tensor *adds[MAX_SUMMED]; /* the last first */
    int count = 0;

    for (; node->op == GGML_OP_ADD && count + 1 < MAX_SUMMED; node = node->src[0]) {
        if (node->src[1]->op != GGML_OP_VIEW)
            return 0;
        adds[count++] = node;
    }
    const struct ggml_tensor *weighted = node->src[0];
    if (!count || !weighted || !is_nth_output(node, weighted, 0) ||
        !match_weighted(match, weighted))
        return 0;
    set_uses_of_last(match, count + 1);
    list(match, node);
    for (int n = 1; n <= count; n++) {
        if (!is_nth_output(adds[count - n]->src[1], weighted, n))
            return 0;
        list(match, adds[count - n]->src[1]);
    }
    for (int n = 1; n <= count; n++)
        list(match, adds[count - n]);
    return count + 1;
}

/* Blocks --------------------------------------------------------------------------------------- */

bool continues_block(const struct ggml_tensor *node)
{
    struct match match;
    struct linear linear;

    return repeated_scales(node) || picked_scales(node) ||
           (!is_product(node) && match_linear(restart(&match), node, &linear)) ||
           match_hidden(restart(&match), node) || match_weighted(restart(&match), node) ||
           match_sum(restart(&match), node);
}

/* Matches, from scratch, a whole block that ends at the node: with the sum of all a token's
 * weighted outputs, with the weighted output of its only expert, or with the down projection. */
static bool match_block(struct match *match, const struct ggml_tensor *node)
{
    const int summed = match_sum(restart(match), node);

    if (summed)
        return summed == match->block.routing_weights->ne[1];
    return (match_weighted(restart(match), node) && node->ne[1] == 1) || /* one expert a token */
           match_down(restart(match), node);
}

/* Whether the matched nodes are the graph's, from first on, and only the last is used elsewhere. */
static bool stands_alone(const struct match *match, const struct ggml_cgraph *graph, int first)
{
    for (int i = 0; i + 1 < match->block.node_count; i++) {
        const struct member *member = &match->members[i];
        if (graph->nodes[first + i] != member->node ||
            member->node->flags & GGML_TENSOR_FLAG_OUTPUT ||
            ggml_node_get_use_count(graph, first + i) != member->uses)
            return false;
    }
    return true;
}

bool find_block(const struct ggml_cgraph *graph, int first, struct block *block)
{
    struct match match;

    for (int count = MIN(MAX_NODES, graph->n_nodes - first); count > 1; count--) {
        const struct ggml_tensor *last = graph->nodes[first + count - 1];
        if (match_block(&match, last) && match.block.node_count == count &&
            stands_alone(&match, graph, first)) {
            *block = match.block;
            block->output = last;
            return true;
        }
    }
    return false;
}
