/* calls.c - times libmoed's calls on weights from memory, as another engine would make them.
 *
 *     calls OPERATION FILE TYPE EXPERTS ROWS COLS TOP_K SECONDS TOKENS...
 *
 * FILE holds one matrix of that GGUF type, which every expert gets. OPERATION is pack, multiply,
 * merged or unmerged; the last two are moed_run. It prints a call's median milliseconds, on a line
 * for each number of tokens.
 */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/random.h"
#include "experts/moed.h"

enum { FEWEST_RUNS = 3, MOST_RUNS = 1000, MOST_COPIES = 256 };

/* The calls take turns among copies of the weights that fill this much, and so miss the caches. */
enum { COLD_BYTES = 256 << 20 };

struct timed {
    const char *operation;
    struct moed_tensor tensor;
    unsigned top_k;
    double seconds;
    size_t copies;
    struct moed_matrices *matrices[MOST_COPIES];
    struct moed_layer *layers[MOST_COPIES];
    struct moed_workspace *workspace;
};

static char error[MOED_ERROR_BYTES];

static void check(int status)
{
    if (status != MOED_OK)
        errx(1, "%s", error);
}

static void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count, size);

    if (!memory)
        errx(1, "out of memory");
    return memory;
}

static size_t number(const char *text)
{
    return strtoul(text, NULL, 10);
}

/* Gives the tensor its data and stride: the file's bytes, once for each of its matrices. */
static void read_matrices(const char *path, struct moed_tensor *tensor)
{
    FILE *file = fopen(path, "rb");

    if (!file || fseek(file, 0, SEEK_END) != 0)
        err(1, "%s", path);
    tensor->stride = (size_t)ftell(file);
    char *data = allocate(tensor->count, tensor->stride);
    for (size_t i = 0; i < tensor->count; i++)
        if (fseek(file, 0, SEEK_SET) != 0 ||
            fread(data + i * tensor->stride, tensor->stride, 1, file) != 1)
            errx(1, "cannot read %s", path);
    fclose(file);
    tensor->data = data;
}

static struct moed_matrices *pack(struct moed_tensor tensor)
{
    struct moed_matrices *matrices;

    check(moed_pack(&tensor, NULL, &matrices, error));
    return matrices;
}

/* A layer whose gate and up are the tensor, and whose down has the same bytes in the other shape.
 */
static struct moed_layer *create_layer(struct moed_tensor up)
{
    struct moed_tensor down = up;
    struct moed_layer *layer;

    down.rows = up.cols;
    down.cols = up.rows;
    const struct moed_linear linears[] = {
        {.matrices = pack(up)}, {.matrices = pack(up)}, {.matrices = pack(down)}};
    check(moed_layer_create(linears, &layer, error));
    return layer;
}

/* Packs the copies of the matrices or of the layer, whichever the operation needs. */
static void prepare(struct timed *s)
{
    const bool layers = strstr(s->operation, "merged");
    const size_t bytes = s->tensor.count * s->tensor.stride * (layers ? 3 : 1);

    for (; s->copies < MOST_COPIES && s->copies * bytes < COLD_BYTES; s->copies++) {
        if (layers)
            s->layers[s->copies] = create_layer(s->tensor);
        else
            s->matrices[s->copies] = pack(s->tensor);
    }
    check(moed_workspace_create(NULL, 0, 2048, &s->workspace, error));
}

/* Gives each of the span's tokens top_k different random experts. */
static void draw_experts(const struct timed *s, size_t run, const struct moed_span *span)
{
    for (size_t token = 0; token < span->tokens; token++) {
        int32_t *chosen = span->experts + token * s->top_k;
        size_t wanted = s->top_k;

        for (size_t e = 0; e < s->tensor.count; e++)
            if (random_word(run << 32 | token, e) % (s->tensor.count - e) < wanted)
                chosen[--wanted] = (int32_t)e;
    }
}

/* Makes one call, on the copy whose turn it is, and returns its seconds. */
static double time_call(const struct timed *s, size_t run, struct moed_span *span)
{
    struct moed_matrices *packed = NULL;

    draw_experts(s, run, span);
    const double start = clock_now();
    if (!s->copies)
        packed = pack(s->tensor);
    else if (s->layers[0])
        check(moed_run(s->workspace, s->layers[run % s->copies], span, 1, error));
    else
        check(moed_multiply(s->workspace,
                            &(struct moed_product){s->matrices[run % s->copies], span->tokens,
                                                   s->top_k, span->experts, span->x, span->y},
                            error));
    const double seconds = clock_now() - start;
    moed_matrices_destroy(packed);
    return seconds;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_median(const struct timed *s, size_t tokens)
{
    const size_t pairs = tokens * s->top_k, inputs = tokens * s->tensor.cols;
    float *x = allocate(inputs, sizeof *x), *weights = allocate(pairs, sizeof *weights);
    struct moed_span span = {
        .operation = MOED_EXPERTS,
        .tokens = tokens,
        .top_k = s->top_k,
        .x = x,
        .y = allocate(pairs * (s->tensor.rows + s->tensor.cols), sizeof *span.y),
        .experts = allocate(pairs, sizeof *span.experts),
        .weights = strcmp(s->operation, "merged") == 0 ? weights : NULL,
        .activation = &(struct moed_activation){MOED_SWISH, .beta = 1},
    };
    double times[MOST_RUNS];
    size_t runs = 0;

    for (size_t i = 0; i < inputs; i++)
        x[i] = (float)(int16_t)random_word(0, i) * 0x1p-14F;
    for (size_t i = 0; i < pairs; i++)
        weights[i] = 1 / (float)s->top_k;
    time_call(s, MOST_RUNS, &span); /* the workspace grows, and y gets its pages */
    for (const double end = clock_now() + s->seconds;
         runs < FEWEST_RUNS || (runs < MOST_RUNS && clock_now() < end); runs++)
        times[runs] = time_call(s, runs, &span);
    qsort(times, runs, sizeof *times, ascending);
    printf("%g\n", times[runs / 2] * 1e3);
    free(x);
    free(weights);
    free(span.y);
    free(span.experts);
}

int main(int argc, char **argv)
{
    static struct timed s;

    if (argc < 10)
        errx(2, "usage: calls OPERATION FILE TYPE EXPERTS ROWS COLS TOP_K SECONDS TOKENS...");
    s.operation = argv[1];
    s.tensor = (struct moed_tensor){.type = argv[3],
                                    .count = number(argv[4]),
                                    .rows = number(argv[5]),
                                    .cols = number(argv[6])};
    s.top_k = (unsigned)number(argv[7]);
    s.seconds = strtod(argv[8], NULL);
    read_matrices(argv[2], &s.tensor);
    if (strcmp(s.operation, "pack") != 0)
        prepare(&s);
    for (int i = 9; i < argc; i++)
        print_median(&s, number(argv[i]));
    return 0;
}
