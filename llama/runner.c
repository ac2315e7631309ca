#include "llama/runner.h"

#include <stdio.h>

#include "base/text.h"
#include "ggml-impl.h"
#include "llama/block_weights.h"
#include "llama/buffer.h"
#include "llama/claims.h"
#include "llama/remote.h"
#include "llama/settings.h"
#include "llama/staging.h"

/* llama.cpp's batches have 512 tokens by default, and people raise that to about this. */
enum { BATCH_TOKENS = 2048 };

/* The id with which MUL_MAT_ID asks for a row of zeros. */
enum { NO_EXPERT = -1 };

struct runner {
    struct moed_workspace *workspace;
    struct remote *remote; /* NULL without MOED_URL */
    ggml_backend_t cpu;
    ggml_backend_set_n_threads_t set_cpu_threads;
    int threads;
    struct staging x, experts, routing_weights;
    size_t routed_blocks, routed_products, dense_calls; /* that it has run */
};

static enum status out_of_memory(struct error *err)
{
    return fail(err, ERR_MEMORY, "out of memory");
}

/* The engine's status as an enum status, except that an overflow becomes OK: ggml passes on values
 * that are not finite, so they are no failure here either. */
static enum status engine_status(int status)
{
    return status == MOED_ERR_OVERFLOW ? OK : (enum status)status;
}

/* Inputs ------------------------------------------------------------------------------------- */

/* The id of a token's nth expert. */
static int32_t id_at(const struct ggml_tensor *ids, int64_t token, int64_t nth)
{
    return *(const int32_t *)((const char *)ids->data + (size_t)token * ids->nb[1] +
                              (size_t)nth * ids->nb[0]);
}

/* Whether no token names an expert twice, or names NO_EXPERT. Routing by a table can do either. */
static bool ids_are_distinct(const struct ggml_tensor *ids)
{
    for (int64_t token = 0; token < ids->ne[1]; token++) {
        for (int64_t i = 0; i < ids->ne[0]; i++) {
            const int32_t id = id_at(ids, token, i);
            bool distinct = id != NO_EXPERT;
            for (int64_t earlier = 0; earlier < i; earlier++)
                distinct &= id != id_at(ids, token, earlier);
            if (!distinct)
                return false;
        }
    }
    return true;
}

/* Lists, in runner->experts, the index of the matrix for each row of a product's result. For
 * MUL_MAT_ID that is a copy of the ids, with 0 for NO_EXPERT. MUL_MAT has one matrix, or one for
 * each run of its input's third axis. Returns NULL if memory runs out. */
static int32_t *stage_experts(struct runner *runner, const struct ggml_tensor *product)
{
    const struct ggml_tensor *x = product->src[1], *ids = product->src[2];
    const int64_t rows = ggml_nrows(product);
    int32_t *experts = ids ? staging_copy(&runner->experts, ids, runner->threads)
                           : staging_reserve(&runner->experts, (size_t)rows * sizeof *experts);

    for (int64_t row = 0; experts && row < rows; row++) {
        if (!ids)
            experts[row] = (int32_t)(row / x->ne[1] % x->ne[2] * product->src[0]->ne[2] / x->ne[2]);
        else if (experts[row] == NO_EXPERT)
            experts[row] = 0; /* clear_skipped_rows undoes its product */
    }
    return experts;
}

/* Fills in a span's tokens, top_k, experts and x from a product's inputs. x is copied if copy_x is
 * set or it is not contiguous. Where each of a token's experts has an input of its own, each of
 * those inputs counts as a token with one expert. */
static enum status stage_inputs(struct runner *runner, const struct ggml_tensor *product,
                                bool copy_x, struct moed_span *span, struct error *err)
{
    const struct ggml_tensor *x = product->src[1];

    span->tokens = (size_t)ggml_nrows(x);
    span->top_k = (unsigned)((size_t)ggml_nrows(product) / span->tokens);
    span->experts = stage_experts(runner, product);
    span->x = copy_x ? staging_copy(&runner->x, x, runner->threads)
                     : staging_contiguous(&runner->x, x, runner->threads);
    return span->experts && span->x ? OK : out_of_memory(err);
}

/* Products ----------------------------------------------------------------------------------- */

/* Multiplies each of the span's tokens by its experts' packed matrices, into span->y. */
static enum status multiply(struct runner *runner, const struct moed_matrices *matrices,
                            const struct moed_span *span, struct error *err)
{
    const struct moed_product product = {matrices,      span->tokens, span->top_k,
                                         span->experts, span->x,      span->y};

    return engine_status(moed_multiply(runner->workspace, &product, err->message));
}

/* Packs a tensor, multiplies the span by it, and frees the packed copy. It is for matrices that are
 * no model's weights, as in ggml's own tests of a backend. */
static enum status pack_and_multiply(struct runner *runner, const struct ggml_tensor *tensor,
                                     const struct moed_span *span, struct error *err)
{
    const struct moed_tensor source = as_moed_tensor(tensor, tensor->data);
    const struct moed_packing packing = {plugin_settings.isa, .threads = (unsigned)runner->threads,
                                         .no_numa = true};
    struct moed_matrices *matrices;

    TRY(engine_status(moed_pack(&source, &packing, &matrices, err->message)));
    enum status status = multiply(runner, matrices, span, err);
    moed_matrices_destroy(matrices);
    return status;
}

/* Has the daemon compute one product, into span.y. A tensor that holds both gate and up takes two
 * calls, each of which fills half of every row. */
static enum status multiply_at_daemon(struct runner *runner, const struct ggml_tensor *product,
                                      struct moed_span span, struct error *err)
{
    const struct weight *weight = weight_of(product->src[0]);
    struct remote_job job = {
        .layer = weight->role.layer,
        .inputs = (size_t)product->src[0]->ne[0],
        .outputs = (size_t)product->ne[0] / weight->role.count,
        .y_pitch = (size_t)product->ne[0],
        .span = span,
        .threads = runner->threads,
    };

    for (unsigned i = 0; i < weight->role.count; i++, job.span.y += job.outputs) {
        job.span.projection = weight->role.first + i;
        job.fingerprints[job.span.projection].matrix = weight->fingerprints[job.span.projection];
        TRY(remote_run(runner->remote, &job, err));
    }
    return OK;
}

/* Zeroes each row of a MUL_MAT_ID's result whose id is NO_EXPERT. */
static void clear_skipped_rows(const struct ggml_tensor *product)
{
    const struct ggml_tensor *ids = product->src[2];

    for (int64_t row = 0; ids && row < ggml_nrows(product); row++)
        if (id_at(ids, row / ids->ne[0], row % ids->ne[0]) == NO_EXPERT)
            memset((char *)product->data + (size_t)row * product->nb[1], 0, product->nb[1]);
}

/* Computes one MUL_MAT or MUL_MAT_ID node: from packed weights, at the daemon, or by packing its
 * matrices on the spot. Rows for NO_EXPERT become zeros. The runner counts the call. */
static enum status run_product(struct runner *runner, const struct ggml_tensor *product,
                               struct error *err)
{
    const struct weight *weight = weight_of(product->src[0]);
    struct moed_span span = {.operation = MOED_PROJECT, .y = product->data};

    TRY(stage_inputs(runner, product, false, &span, err));
    if (!weight)
        TRY(pack_and_multiply(runner, product->src[0], &span, err));
    else if (weight->matrices)
        TRY(multiply(runner, weight->matrices, &span, err));
    else
        TRY(multiply_at_daemon(runner, product, span, err));
    clear_skipped_rows(product);
    ++*(product->src[2] ? &runner->routed_products : &runner->dense_calls);
    return OK;
}

/* Blocks ------------------------------------------------------------------------------------- */

/* Has the daemon run a whole block on the span's tokens, into span->y. It fails as remote_run
 * does. */
static enum status run_block_at_daemon(struct runner *runner, const struct block_weights *weights,
                                       const struct moed_span *span, size_t d_model,
                                       struct error *err)
{
    struct remote_job job = {
        .layer = weights->layer_index,
        .inputs = d_model,
        .outputs = d_model,
        .y_pitch = d_model,
        .span = *span,
        .threads = runner->threads,
    };

    memcpy(job.fingerprints, weights->fingerprints, sizeof job.fingerprints);
    return remote_run(runner->remote, &job, err);
}

/* Computes a whole block as one call of the engine or the daemon, and counts it. Returns
 * ERR_CANCELLED, and has written nothing, if the block must run as single products: its weights do
 * not make one layer, a token's ids are not distinct, or the daemon has other scales or biases.
 *
 * ggml lets the output reuse the memory of any input. So the ids and the routing weights are always
 * copied, and x is whenever the tokens might be cut into several batches or requests. */
static enum status run_block(struct runner *runner, const struct block *block, struct error *err)
{
    const struct ggml_tensor *up = block->linears[MOED_UP].product, *ids = up->src[2];
    const struct block_weights *weights = block_weights_of(block);
    struct moed_span span = {
        .operation = MOED_EXPERTS, .y = block->output->data, .activation = &block->activation};

    if (!weights || (ids && !ids_are_distinct(ids)))
        return ERR_CANCELLED;
    const bool at_daemon = weights->place == BLOCK_AT_DAEMON;
    TRY(stage_inputs(runner, up, at_daemon || ggml_nrows(up->src[1]) > BATCH_TOKENS, &span, err));
    if (block->routing_weights) {
        span.weights =
            staging_copy(&runner->routing_weights, block->routing_weights, runner->threads);
        if (!span.weights)
            return out_of_memory(err);
    }
    if (at_daemon)
        TRY(run_block_at_daemon(runner, weights, &span, (size_t)block->output->ne[0], err));
    else
        TRY(engine_status(moed_run(runner->workspace, weights->layer, &span, 1, err->message)));
    ++*(ids ? &runner->routed_blocks : &runner->dense_calls);
    return OK;
}

/* Graphs ------------------------------------------------------------------------------------- */

/* Whether a node needs computing: the graph asks for it, it is not a mere view, and it has
 * values. */
static bool has_work(const struct ggml_tensor *node)
{
    return node->flags & GGML_TENSOR_FLAG_COMPUTE && !ggml_op_is_empty(node->op) &&
           !ggml_is_empty(node);
}

/* Runs the whole block that begins at node number *at, if there is one and it can run as one call,
 * or else that product alone. Moves *at past the nodes that it ran. */
static enum status run_with_moed(struct runner *runner, struct ggml_cgraph *graph, int *at,
                                 struct error *err)
{
    const struct weight *weight = weight_of(graph->nodes[*at]->src[0]);
    struct block block;

    if (weight && weight->may_begin_block && find_block(graph, *at, &block) &&
        has_work(block.output)) {
        enum status status = run_block(runner, &block, err);
        if (status != ERR_CANCELLED) {
            *at += block.node_count;
            return status;
        }
    }
    return run_product(runner, graph->nodes[(*at)++], err);
}

/* Runs the nodes from number *at up to moed's next product on ggml's CPU backend, and moves *at
 * past them. It uses one thread if they are all small. */
static enum status run_with_ggml(struct runner *runner, struct ggml_cgraph *graph, int *at,
                                 struct error *err)
{
    const int first = *at;
    bool small = true;

    for (; *at < graph->n_nodes && !is_for_moed(graph->nodes[*at]); ++*at)
        small &= !has_work(graph->nodes[*at]) || is_small(graph->nodes[*at]);
    runner->set_cpu_threads(runner->cpu, small ? 1 : runner->threads);

    struct ggml_cgraph nodes = *graph;
    nodes.nodes += first;
    nodes.n_nodes = *at - first;
    nodes.uid = 0; /* or a backend could take it for the whole graph, which it has seen */
    if (ggml_backend_graph_compute(runner->cpu, &nodes) != GGML_STATUS_SUCCESS)
        return fail(err, ERR_SYSTEM, "ggml could not compute %s", graph->nodes[first]->name);
    return OK;
}

enum status runner_compute(struct runner *runner, struct ggml_cgraph *graph, struct error *err)
{
    TRY(engine_status(
        moed_workspace_set_threads(runner->workspace, (unsigned)runner->threads, err->message)));
    for (int at = 0; at < graph->n_nodes;) {
        if (!has_work(graph->nodes[at]))
            at++;
        else if (is_for_moed(graph->nodes[at]))
            TRY(run_with_moed(runner, graph, &at, err));
        else
            TRY(run_with_ggml(runner, graph, &at, err));
    }
    return OK;
}

/* Runners ------------------------------------------------------------------------------------ */

struct daemon_check {
    struct remote *remote;
    enum status status;
    struct error *err;
    bool found_any;
};

/* A visitor that checks a weight against the daemon, unless it is packed here, and keeps the status
 * in the daemon_check. Any failure but ERR_NOT_FOUND ends the visit: a layer that the daemon lacks
 * may be one that never runs, such as that for drafting tokens. */
static bool check_weight(void *context, const struct weight *weight)
{
    struct daemon_check *check = context;

    if (weight->matrices)
        return true;
    check->status =
        remote_check(check->remote, weight->role.layer, weight->fingerprints, check->err);
    check->found_any |= check->status == OK;
    return check->status == OK || check->status == ERR_NOT_FOUND;
}

/* Opens runner->remote, and checks the weights that were left to the daemon. Fails if the daemon
 * refuses, has other weights, or has none of the layers. A daemon that is away may still be
 * loading, so that is only a warning on stderr. Every call checks again. */
static enum status connect_to_daemon(struct runner *runner, struct error *err)
{
    TRY(remote_open(&runner->remote, err));
    struct daemon_check check = {runner->remote, OK, err, false};
    weights_visit(check_weight, &check);
    if (check.status == ERR_NOT_FOUND && check.found_any)
        return OK;
    if (check.status != ERR_BUSY)
        return check.status;
    make_printable(err->message);
    fprintf(stderr, "moed: %s; requests will wait for it\n", err->message);
    return OK;
}

/* Gives a zeroed runner its CPU backend, ggml's default thread count and an engine's workspace.
 * With MOED_URL, it also connects to the daemon. */
static enum status start(struct runner *runner, struct error *err)
{
    runner->cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    if (!runner->cpu)
        return fail(err, ERR_SYSTEM, "ggml has no CPU backend");
    runner->set_cpu_threads = (ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(ggml_backend_get_device(runner->cpu)),
        "ggml_backend_set_n_threads");
    runner->threads = GGML_DEFAULT_N_THREADS;
    TRY(engine_status(
        moed_workspace_create(NULL, 1, BATCH_TOKENS, &runner->workspace, err->message)));
    return plugin_settings.daemon.url ? connect_to_daemon(runner, err) : OK;
}

enum status runner_create(struct runner **runner, struct error *err)
{
    *runner = calloc(1, sizeof **runner);
    if (!*runner)
        return out_of_memory(err);

    enum status status = start(*runner, err);
    if (status != OK) {
        runner_destroy(*runner);
        *runner = NULL;
    }
    return status;
}

void runner_destroy(struct runner *runner)
{
    if (!runner)
        return;
    GGML_LOG_DEBUG("moed: ran %zu routed blocks, %zu routed products and %zu dense calls\n",
                   runner->routed_blocks, runner->routed_products, runner->dense_calls);
    remote_close(runner->remote);
    moed_workspace_destroy(runner->workspace);
    ggml_backend_free(runner->cpu);
    free(runner->x.bytes);
    free(runner->experts.bytes);
    free(runner->routing_weights.bytes);
    free(runner);
}

void runner_set_threads(struct runner *runner, int threads)
{
    runner->threads = threads;
}
