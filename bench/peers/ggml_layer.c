/* ggml_layer.c - a worker (see worker.py) that runs a layer on ggml, or with -DIK_FORK on
 * ik_llama.cpp's fork of it. The graph is the one that each project builds for Mixtral, with gate
 * and up merged into one tensor. That is ik_llama.cpp's -muge, which gains it up to 5%.
 *
 * Repacking the weights helps with some types and batch sizes, and hurts with others. So the worker
 * holds the layer both ways, as two variants, if the library repacks any of its types.
 */
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml.h>
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>

typedef struct ggml_context context;
typedef struct ggml_tensor tensor;

/* Values do not change the time, so a tensor repeats this many drawn rows. The number is prime, so
 * that experts differ from each other, and a wrong expert or row shows in the check. */
enum { DRAWN_ROWS = 127 };

enum variant { PLAIN, REPACKED, VARIANTS };

struct weights {
    tensor *as[VARIANTS]; /* the same tensor twice, if its type is not repacked */
    float *drawn;         /* the rows that it repeats, dequantized */
    int drawn_rows;
};

struct peer_layer {
    int d_model, d_hidden, experts, top_k;
    struct weights router, gate_up, down;
};

static context *new_context(void)
{
    return ggml_init((struct ggml_init_params){.mem_size = 1 << 20, .no_alloc = true});
}

/* A tensor of this shape and type in a buffer of its own, on huge pages as in moed. */
static tensor *new_tensor(const tensor *like, ggml_backend_buffer_type_t kind)
{
    tensor *t = ggml_dup_tensor(new_context(), like);
    ggml_backend_buffer_t buffer =
        ggml_backend_buft_alloc_buffer(kind, ggml_backend_buft_get_alloc_size(kind, t));
    void *base = ggml_backend_buffer_get_base(buffer);

    madvise((void *)((uintptr_t)base & -4096), ggml_nbytes(t), MADV_HUGEPAGE);
    ggml_backend_tensor_alloc(buffer, t, base);
    return t;
}

/* Fills a tensor in plain memory with copies of some bytes, end to end. */
static void fill_repeating(tensor *t, const void *bytes, size_t count)
{
    const size_t total = ggml_nbytes(t);

#pragma omp parallel for
    for (size_t at = 0; at < total; at += count)
        memcpy((char *)t->data + at, bytes, total - at < count ? total - at : count);
}

/* What differs between the two libraries ------------------------------------------------------ */

#ifdef IK_FORK

void iqk_repack_tensor(tensor *weights);

#define quantize(...)     ggml_quantize_chunk(__VA_ARGS__, NULL)
#define dequantizer(type) ggml_internal_get_type_traits(type).to_float
#define top_k_of          ggml_top_k
#define merge             ggml_mul_multi_add

/* A copy of the weights as -rtr repacks them, or else the weights themselves. Repacking changes a
 * tensor's type, so a trial on one expert tells which. */
static tensor *repacked(tensor *weights)
{
    tensor *one = ggml_new_tensor_2d(new_context(), weights->type, weights->ne[0], weights->ne[1]);
    tensor *trial = new_tensor(one, ggml_backend_cpu_buffer_type());

    fill_repeating(trial, weights->data, weights->nb[2]);
    iqk_repack_tensor(trial);
    if (trial->type == weights->type)
        return weights;

    tensor *copy = new_tensor(weights, ggml_backend_cpu_buffer_type());
    fill_repeating(copy, weights->data, ggml_nbytes(weights));
    iqk_repack_tensor(copy);
    return copy;
}

static ggml_backend_t new_backend(int threads)
{
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, threads);
    return backend;
}

static tensor *swiglu(context *c, tensor *gate_up, tensor *x, tensor *chosen)
{
    return ggml_moe_up_gate(c, gate_up, NULL, x, chosen, GGML_UNARY_OP_SILU);
}

#else

#include <ggml-cpu.h>

#define quantize          ggml_quantize_chunk
#define dequantizer(type) ggml_get_type_traits(type)->to_float
#define top_k_of          ggml_argsort_top_k

/* A copy of the weights in the first repacking buffer that can multiply them, as llama.cpp chooses,
 * or else the weights themselves. */
static tensor *repacked(tensor *weights)
{
    ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
    ggml_backend_dev_t device = ggml_backend_reg_dev_get(cpu, 0);
    ggml_backend_dev_get_extra_bufts_t extra =
        ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts");
    context *c = new_context();
    tensor *trial = ggml_dup_tensor(c, weights);
    tensor *product =
        ggml_mul_mat_id(c, trial, ggml_new_tensor_3d(c, GGML_TYPE_F32, weights->ne[0], 1, 1),
                        ggml_new_tensor_2d(c, GGML_TYPE_I32, 1, 1));

    for (ggml_backend_buffer_type_t *kind = extra(device); *kind; kind++) {
        trial->buffer = ggml_backend_buft_alloc_buffer(*kind, 0);
        if (ggml_backend_dev_supports_op(device, product)) {
            tensor *copy = new_tensor(weights, *kind);
            ggml_backend_tensor_set(copy, weights->data, 0, ggml_nbytes(weights));
            return copy;
        }
    }
    return weights;
}

static ggml_backend_t new_backend(int threads)
{
    ggml_backend_t backend = ggml_backend_cpu_init();
    struct ggml_threadpool_params pool = ggml_threadpool_params_default(threads);
    ggml_backend_cpu_set_n_threads(backend, threads);
    ggml_backend_cpu_set_threadpool(backend, ggml_threadpool_new(&pool));
    return backend;
}

static tensor *swiglu(context *c, tensor *gate_up, tensor *x, tensor *chosen)
{
    return ggml_swiglu(c, ggml_mul_mat_id(c, gate_up, x, chosen));
}

static tensor *merge(context *c, tensor *outputs, tensor *weights)
{
    tensor *parts = ggml_mul(c, outputs, weights), *sum = NULL;

    for (int i = 0; i < parts->ne[1]; i++) {
        tensor *part =
            ggml_view_2d(c, parts, parts->ne[0], parts->ne[2], parts->nb[2], i * parts->nb[1]);
        sum = sum ? ggml_add(c, sum, part) : part;
    }
    return sum;
}

#endif

/* The layer ----------------------------------------------------------------------------------- */

static float *draw_normal(size_t count, double deviation)
{
    float *values = malloc(count * sizeof *values);

    for (size_t i = 0; i < count; i++)
        values[i] = deviation * sqrt(-2 * log(1 - drand48())) * cos(2 * M_PI * drand48());
    return values;
}

static enum ggml_type type_named(const char *name)
{
    enum ggml_type type = 0;

    while (!ggml_type_name(type) || strcasecmp(ggml_type_name(type), name))
        GGML_ASSERT(++type < GGML_TYPE_COUNT);
    return type;
}

/* Draws and quantizes a tensor. A router, which is the tensor with one matrix, repeats no row,
 * since equal rows would tie. */
static struct weights new_weights(const char *type_name, int inputs, int outputs, int matrices)
{
    const enum ggml_type type = type_named(type_name);
    const int rows = matrices == 1 ? outputs : DRAWN_ROWS;
    tensor *plain = new_tensor(ggml_new_tensor_3d(new_context(), type, inputs, outputs, matrices),
                               ggml_backend_cpu_buffer_type());
    float *values = draw_normal((size_t)rows * inputs, 1 / sqrt(inputs));
    float *importance = malloc(inputs * sizeof *importance); /* the 2-bit types need it */
    char *blocks = malloc(rows * plain->nb[1]);

    for (int i = 0; i < inputs; i++)
        importance[i] = 1;
    quantize(type, values, blocks, 0, rows, inputs, importance);
    for (int r = 0; type != GGML_TYPE_F32 && r < rows; r++)
        dequantizer(type)(blocks + r * plain->nb[1], values + (size_t)r * inputs, inputs);
    fill_repeating(plain, blocks, rows * plain->nb[1]);
    free(importance);
    free(blocks);
    return (struct weights){{plain, repacked(plain)}, values, rows};
}

static struct peer_layer new_layer(char **argv)
{
    struct peer_layer layer = {atoi(argv[1]), atoi(argv[2]), atoi(argv[3]), atoi(argv[4])};

    layer.router = new_weights("f32", layer.d_model, layer.experts, 1);
    layer.gate_up = new_weights(argv[5], layer.d_model, 2 * layer.d_hidden, layer.experts);
    layer.down = new_weights(argv[6], layer.d_hidden, layer.d_model, layer.experts);
    return layer;
}

static int count_variants(const struct peer_layer *layer)
{
    bool same = layer->gate_up.as[REPACKED] == layer->gate_up.as[PLAIN] &&
                layer->down.as[REPACKED] == layer->down.as[PLAIN];

    return same ? 1 : VARIANTS;
}

static tensor *forward(context *c, const struct peer_layer *layer, enum variant variant, tensor *x)
{
    int tokens = x->ne[1], top_k = layer->top_k;
    tensor *scores = ggml_soft_max(c, ggml_mul_mat(c, layer->router.as[PLAIN], x));
    tensor *chosen = top_k_of(c, scores, top_k);

    tensor *weights = ggml_reshape_3d(c, scores, 1, layer->experts, tokens);
    weights = ggml_reshape_2d(c, ggml_get_rows(c, weights, chosen), top_k, tokens);
    weights = ggml_reshape_3d(c, ggml_div(c, weights, ggml_sum_rows(c, weights)), 1, top_k, tokens);

    tensor *hidden = swiglu(c, layer->gate_up.as[variant],
                            ggml_reshape_3d(c, x, layer->d_model, 1, tokens), chosen);
    return merge(c, ggml_mul_mat_id(c, layer->down.as[variant], hidden, chosen), weights);
}

/* The check ----------------------------------------------------------------------------------- */

/* Multiplies x by one of a tensor's matrices, in double precision. */
static void multiply(const struct weights *w, int matrix, const double *x, double *y)
{
    const size_t inputs = w->as[PLAIN]->ne[0], outputs = w->as[PLAIN]->ne[1];

    for (size_t r = 0; r < outputs; r++) {
        const float *row = w->drawn + (matrix * outputs + r) % w->drawn_rows * inputs;

        y[r] = r < w->drawn_rows ? 0 : y[r - w->drawn_rows];
        for (size_t i = 0; r < w->drawn_rows && i < inputs; i++)
            y[r] += row[i] * x[i];
    }
}

/* The relative L2 error of one token's outputs, against plain arithmetic on the same weights. */
static double error_of(const struct peer_layer *layer, const float *token, const float *actual)
{
    double x[layer->d_model], logits[layer->experts], gate[2 * layer->d_hidden];
    double *up = gate + layer->d_hidden;
    double output[layer->d_model], sum[layer->d_model], total = 0, wrong = 0, whole = 0;

    for (int i = 0; i < layer->d_model; i++) {
        x[i] = token[i];
        sum[i] = 0;
    }
    multiply(&layer->router, 0, x, logits);
    for (int k = 0; k < layer->top_k; k++) {
        int best = 0;
        for (int e = 0; e < layer->experts; e++)
            best = logits[e] > logits[best] ? e : best;

        multiply(&layer->gate_up, best, x, gate);
        for (int i = 0; i < layer->d_hidden; i++)
            up[i] *= exp(logits[best]) * gate[i] / (1 + exp(-gate[i]));
        multiply(&layer->down, best, up, output);
        for (int i = 0; i < layer->d_model; i++)
            sum[i] += output[i];
        total += exp(logits[best]);
        logits[best] = -INFINITY;
    }
    for (int i = 0; i < layer->d_model; i++) {
        wrong += pow(actual[i] - sum[i] / total, 2);
        whole += pow(sum[i] / total, 2);
    }
    return sqrt(wrong / whole);
}

/* The protocol -------------------------------------------------------------------------------- */

/* A variant's graph for one batch size. It is kept, so that its memory is touched only once. */
struct batch_graph {
    enum variant variant;
    tensor *x, *y;
    struct ggml_cgraph *graph;
    struct batch_graph *next;
};

/* A run's tokens begin at one of this many places in a stream of normal values. */
enum { TOKEN_PLACES = 1 << 20 };

struct bench {
    struct peer_layer layer;
    ggml_backend_t backend;
    volatile char *sweep;
    size_t sweep_bytes;
    float *normal; /* TOKEN_PLACES + d_model values */
    struct batch_graph *batches;
};

static struct batch_graph *batch_for(struct bench *bench, enum variant variant, int tokens)
{
    for (struct batch_graph *batch = bench->batches; batch; batch = batch->next)
        if (batch->variant == variant && batch->x->ne[1] == tokens)
            return batch;

    context *c = new_context();
    struct batch_graph *batch = malloc(sizeof *batch);
    tensor *x = new_tensor(ggml_new_tensor_2d(c, GGML_TYPE_F32, bench->layer.d_model, tokens),
                           ggml_backend_cpu_buffer_type());

    *batch = (struct batch_graph){variant, x, forward(c, &bench->layer, variant, x),
                                  ggml_new_graph(c), bench->batches};
    ggml_set_output(batch->y);
    ggml_build_forward_expand(batch->graph, batch->y);
    GGML_ASSERT(
        ggml_gallocr_alloc_graph(ggml_gallocr_new(ggml_backend_cpu_buffer_type()), batch->graph));
    return bench->batches = batch;
}

static float *token_of(const tensor *tokens, int64_t token)
{
    return (float *)tokens->data + token * tokens->ne[0];
}

/* Drives the weights out of the caches, draws tokens, and returns the seconds that a run takes. */
static double run(const struct bench *bench, const struct batch_graph *batch, bool same_experts)
{
    const float *drawn = NULL;

#pragma omp parallel for
    for (size_t at = 0; at < bench->sweep_bytes; at += 64)
        (void)bench->sweep[at];
    for (int64_t token = 0; token < batch->x->ne[1]; token++) {
        if (token == 0 || !same_experts)
            drawn = bench->normal + lrand48() % TOKEN_PLACES;
        memcpy(token_of(batch->x, token), drawn, batch->x->nb[1]);
    }

    double start = omp_get_wtime();
    GGML_ASSERT(ggml_backend_graph_compute(bench->backend, batch->graph) == GGML_STATUS_SUCCESS);
    return omp_get_wtime() - start;
}

/* Runs a batch once, and prints the errors of its first, middle and last tokens. */
static void check(const struct bench *bench, const struct batch_graph *batch, bool same_experts)
{
    run(bench, batch, same_experts);
    for (int i = 0; i < 3; i++) {
        int64_t token = (batch->x->ne[1] - 1) * i / 2;
        printf("%g ",
               error_of(&bench->layer, token_of(batch->x, token), token_of(batch->y, token)));
    }
}

static void time_runs(const struct bench *bench, const struct batch_graph *batch, bool same_experts,
                      double seconds)
{
    double deadline = omp_get_wtime() + seconds;

    do
        printf("%g ", run(bench, batch, same_experts));
    while (omp_get_wtime() < deadline);
}

int main(int argc, char **argv)
{
    GGML_ASSERT(argc == 9);
    omp_set_num_threads(atoi(argv[7]));
    struct bench bench = {new_layer(argv), new_backend(atoi(argv[7])),
                          .sweep_bytes = atol(argv[8])};
    int variant, tokens, same_experts;
    double seconds;

    bench.sweep = memset(malloc(bench.sweep_bytes + 1), 1, bench.sweep_bytes);
    bench.normal = draw_normal(TOKEN_PLACES + bench.layer.d_model, 1);

    printf("ready plain%s\n", count_variants(&bench.layer) > 1 ? " repacked" : "");
    while (fflush(stdout) == 0 &&
           scanf("%d %d %d %lf", &variant, &tokens, &same_experts, &seconds) == 4) {
        const struct batch_graph *batch = batch_for(&bench, variant, tokens);

        if (seconds == 0)
            check(&bench, batch, same_experts);
        else
            time_runs(&bench, batch, same_experts, seconds);
        puts("");
    }
}
