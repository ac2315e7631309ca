/* ggml_layer.c - a worker (see worker.py) that runs a layer on ggml, or with -DIK_FORK on
 * ik_llama.cpp's fork of it. The graph is the one that each project builds for Mixtral.
 *
 * Repacking the weights helps with some types and batch sizes, and hurts with others. So the worker
 * holds the layer both ways, and reports the faster.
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

struct peer_layer {
    int d_model, experts, top_k;
    tensor *router, *gate, *up, *down;
};

struct bench {
    ggml_backend_t backend;
    int threads;
    volatile char *sweep;
    size_t sweep_bytes;
};

static context *new_context(void)
{
    return ggml_init((struct ggml_init_params){.mem_size = 1 << 20, .no_alloc = true});
}

/* What differs between the two libraries. */
#ifdef IK_FORK

void iqk_repack_tensor(tensor *weights);

#define quantize(...) ggml_quantize_chunk(__VA_ARGS__, NULL)
#define top_k_of      ggml_top_k
#define repack        iqk_repack_tensor
#define merge         ggml_mul_multi_add

static ggml_backend_buffer_type_t best_buffer_type(tensor *weights)
{
    (void)weights;
    return ggml_backend_cpu_buffer_type();
}

static ggml_backend_t new_backend(int threads)
{
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, threads);
    return backend;
}

static tensor *swiglu(context *c, const struct peer_layer *layer, tensor *x, tensor *chosen)
{
    return ggml_moe_up_gate(c, layer->up, layer->gate, x, chosen, GGML_UNARY_OP_SILU);
}

#else

#include <ggml-cpu.h>

#define quantize        ggml_quantize_chunk
#define top_k_of        ggml_argsort_top_k
#define repack(weights) (void)0 /* the buffer does it */

/* The first repacking buffer that can multiply these weights, as llama.cpp chooses. */
static ggml_backend_buffer_type_t best_buffer_type(tensor *weights)
{
    ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
    ggml_backend_dev_t device = ggml_backend_reg_dev_get(cpu, 0);
    ggml_backend_dev_get_extra_bufts_t extra =
        ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts");
    context *c = new_context();
    tensor *product =
        ggml_mul_mat_id(c, weights, ggml_new_tensor_3d(c, GGML_TYPE_F32, weights->ne[0], 1, 1),
                        ggml_new_tensor_2d(c, GGML_TYPE_I32, 1, 1));

    for (ggml_backend_buffer_type_t *type = extra(device); *type; type++) {
        weights->buffer = ggml_backend_buft_alloc_buffer(*type, 0);
        bool supported = ggml_backend_dev_supports_op(device, product);
        weights->buffer = NULL;
        if (supported)
            return *type;
    }
    return ggml_backend_cpu_buffer_type();
}

static ggml_backend_t new_backend(int threads)
{
    ggml_backend_t backend = ggml_backend_cpu_init();
    struct ggml_threadpool_params pool = ggml_threadpool_params_default(threads);
    ggml_backend_cpu_set_n_threads(backend, threads);
    ggml_backend_cpu_set_threadpool(backend, ggml_threadpool_new(&pool));
    return backend;
}

static tensor *swiglu(context *c, const struct peer_layer *layer, tensor *x, tensor *chosen)
{
    return ggml_swiglu_split(c, ggml_mul_mat_id(c, layer->gate, x, chosen),
                             ggml_mul_mat_id(c, layer->up, x, chosen));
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

static void fill_normal(float *values, size_t count, double deviation)
{
    for (size_t i = 0; i < count; i++)
        values[i] = deviation * sqrt(-2 * log(1 - drand48())) * cos(2 * M_PI * drand48());
}

/* Every expert has its own memory, on huge pages as in moed. Values do not change the time, so
 * only the first rows are drawn, and the rest repeat them. */
static tensor *new_weights(enum ggml_type type, int inputs, int outputs, int experts, bool repacked)
{
    tensor *weights = ggml_new_tensor_3d(new_context(), type, inputs, outputs, experts);
    size_t drawn_rows = outputs < 128 ? outputs : 128;
    size_t drawn = drawn_rows * weights->nb[1], bytes = ggml_nbytes(weights);
    float *values = malloc(drawn_rows * inputs * sizeof *values);
    float *importance = malloc(inputs * sizeof *importance); /* the 2-bit types need it */
    char *blocks = malloc(bytes);

    fill_normal(values, drawn_rows * inputs, 1 / sqrt(inputs));
    for (int i = 0; i < inputs; i++)
        importance[i] = 1;
    quantize(type, values, blocks, 0, drawn_rows, inputs, importance);
    for (size_t at = drawn; at < bytes; at += drawn)
        memcpy(blocks + at, blocks, bytes - at < drawn ? bytes - at : drawn);

    ggml_backend_buffer_type_t kind =
        repacked ? best_buffer_type(weights) : ggml_backend_cpu_buffer_type();
    ggml_backend_buffer_t buffer =
        ggml_backend_buft_alloc_buffer(kind, ggml_backend_buft_get_alloc_size(kind, weights));
    void *base = ggml_backend_buffer_get_base(buffer);
    madvise((void *)((uintptr_t)base & -4096), bytes, MADV_HUGEPAGE);
    ggml_backend_tensor_alloc(buffer, weights, base);
    ggml_backend_tensor_set(weights, blocks, 0, bytes);
    free(values);
    free(importance);
    free(blocks);
    return weights;
}

static tensor *new_experts(const char *type_name, int inputs, int outputs, int experts,
                           bool repacked)
{
    enum ggml_type type = 0;

    while (!ggml_type_name(type) || strcasecmp(ggml_type_name(type), type_name))
        GGML_ASSERT(++type < GGML_TYPE_COUNT);
    tensor *weights = new_weights(type, inputs, outputs, experts, repacked);
    if (repacked)
        repack(weights);
    return weights;
}

static tensor *forward(context *c, const struct peer_layer *layer, tensor *x)
{
    int tokens = x->ne[1], top_k = layer->top_k;
    tensor *scores = ggml_soft_max(c, ggml_mul_mat(c, layer->router, x));
    tensor *chosen = top_k_of(c, scores, top_k);

    tensor *weights = ggml_reshape_3d(c, scores, 1, layer->experts, tokens);
    weights = ggml_reshape_2d(c, ggml_get_rows(c, weights, chosen), top_k, tokens);
    weights = ggml_reshape_3d(c, ggml_div(c, weights, ggml_sum_rows(c, weights)), 1, top_k, tokens);

    tensor *hidden = swiglu(c, layer, ggml_reshape_3d(c, x, layer->d_model, 1, tokens), chosen);
    return merge(c, ggml_mul_mat_id(c, layer->down, hidden, chosen), weights);
}

static void draw_tokens(tensor *x, bool same_experts)
{
    size_t drawn = same_experts ? 1 : x->ne[1];

    fill_normal(x->data, drawn * x->ne[0], 1);
    for (int64_t token = drawn; token < x->ne[1]; token++)
        memcpy((char *)x->data + token * x->nb[1], x->data, x->nb[1]);
}

static void evict_weights(const struct bench *bench)
{
#pragma omp parallel for num_threads(bench->threads)
    for (size_t at = 0; at < bench->sweep_bytes; at += 64)
        (void)bench->sweep[at];
}

enum { MOST_RUNS = 10000 };

/* The seconds that each run took. The first run is a warm-up. */
struct runs {
    int count;
    double seconds[MOST_RUNS];
};

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(struct runs *runs)
{
    qsort(runs->seconds + 1, runs->count - 1, sizeof *runs->seconds, compare_doubles);
    return runs->seconds[1 + (runs->count - 1) / 2];
}

static void time_runs(const struct bench *bench, const struct peer_layer *layer, int tokens,
                      double seconds, bool same_experts, struct runs *runs)
{
    context *c = new_context();
    tensor *x = ggml_new_tensor_2d(c, GGML_TYPE_F32, layer->d_model, tokens);
    tensor *y = forward(c, layer, x);
    struct ggml_cgraph *graph = ggml_new_graph(c);
    ggml_gallocr_t memory = ggml_gallocr_new(ggml_backend_cpu_buffer_type());

    ggml_set_input(x);
    ggml_set_output(y);
    ggml_build_forward_expand(graph, y);
    GGML_ASSERT(ggml_gallocr_alloc_graph(memory, graph));

    double deadline = omp_get_wtime() + seconds;
    for (runs->count = 0;
         runs->count < 3 || (runs->count < MOST_RUNS && omp_get_wtime() < deadline);) {
        evict_weights(bench);
        draw_tokens(x, same_experts);
        double start = omp_get_wtime();
        GGML_ASSERT(ggml_backend_graph_compute(bench->backend, graph) == GGML_STATUS_SUCCESS);
        runs->seconds[runs->count++] = omp_get_wtime() - start;
    }
    GGML_ASSERT(isnormal(((float *)y->data)[ggml_nelements(y) - 1]));
    ggml_gallocr_free(memory);
    ggml_free(c);
}

static struct peer_layer new_layer(char **argv, bool repacked)
{
    int d_model = atoi(argv[1]), d_hidden = atoi(argv[2]), experts = atoi(argv[3]);
    const char *gate_up_type = argv[5], *down_type = argv[6];

    return (struct peer_layer){
        .d_model = d_model,
        .experts = experts,
        .top_k = atoi(argv[4]),
        .router = new_weights(GGML_TYPE_F32, d_model, experts, 1, repacked),
        .gate = new_experts(gate_up_type, d_model, d_hidden, experts, repacked),
        .up = new_experts(gate_up_type, d_model, d_hidden, experts, repacked),
        .down = new_experts(down_type, d_hidden, d_model, experts, repacked),
    };
}

int main(int argc, char **argv)
{
    GGML_ASSERT(argc == 9);
    struct bench bench = {.threads = atoi(argv[7]), .sweep_bytes = atol(argv[8])};
    static struct runs runs[2];
    int tokens, same_experts;
    double seconds;

    bench.backend = new_backend(bench.threads);
    bench.sweep = memset(malloc(bench.sweep_bytes + 1), 1, bench.sweep_bytes);
    const struct peer_layer layers[2] = {new_layer(argv, false), new_layer(argv, true)};

    puts("ready");
    while (fflush(stdout) == 0 && scanf("%d %lf %d", &tokens, &seconds, &same_experts) == 3) {
        for (int i = 0; i < 2; i++)
            time_runs(&bench, &layers[i], tokens, seconds, same_experts, &runs[i]);
        const struct runs *faster = &runs[median(&runs[1]) < median(&runs[0])];
        for (int run = 0; run < faster->count; run++)
            printf("%g ", faster->seconds[run]);
        puts("");
    }
}
