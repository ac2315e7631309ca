/* Calls every function of moed.h as another program would, and compares its results with float64
 * arithmetic. tests/deploy/test_install.py tests the installed library and its manual. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/version.h"
#include "experts/kernels/isa.h"
#include "tests/support/memory.h"
#include "tests/support/reference.h"
#include "tests/support/scratch.h"
#include "tests/support/synthetic.h"
#include "tests/support/test.h"
#include "tests/support/tolerance.h"

static char error[MOED_ERROR_BYTES];

#define assert_works(call)         \
    do {                           \
        if ((call) != MOED_OK)     \
            fail_msg("%s", error); \
    } while (0)

#define assert_refused(call, status, text)                   \
    do {                                                     \
        assert_int_equal(call, status);                      \
        if (!strstr(error, text))                            \
            fail_msg("expected \"%s\" in: %s", text, error); \
    } while (0)

static const struct moed_activation silu = {MOED_SWISH, .beta = 1};

static void assert_close(const float *actual, const double *expected, size_t count, double typical,
                         const char *what)
{
    double found = relative_error(actual, expected, count);

    if (!(found < 2 * typical))
        fail_msg("%s: the error is %g, where %g is typical", what, found, typical);
}

/* The floats end at a page that faults. Release them with guarded_free. */
static float *random_inputs(size_t count)
{
    float *x = guarded_alloc(count);

    for (size_t i = 0; i < count; i++)
        x[i] = random_bell();
    return x;
}

/* A token may get the same choice twice. The caller frees the array. */
static int32_t *random_choices(size_t count, size_t limit)
{
    int32_t *choices = zeroed(count, sizeof *choices);

    for (size_t i = 0; i < count; i++)
        choices[i] = (int32_t)random_below((unsigned)limit);
    return choices;
}

static struct moed_workspace *create_workspace(const struct moed_model *model, unsigned threads,
                                               size_t batch_tokens)
{
    struct moed_workspace *workspace = NULL;

    assert_works(moed_workspace_create(model, threads, batch_tokens, &workspace, error));
    return workspace;
}

static struct moed_matrices *pack(const struct moed_tensor *tensor, const char *isa, void *memory)
{
    struct moed_matrices *matrices = NULL;

    assert_works(moed_pack(tensor, &(struct moed_packing){isa, 2, memory}, &matrices, error));
    return matrices;
}

static const char *random_isa(void)
{
    unsigned count = 1;

    while (isa_available(count))
        count++;
    return isa_name(isa_available(random_below(count)));
}

/* Products ----------------------------------------------------------------------------------- */

/* Multiplies random tokens by random choices among the matrices, which were packed from tensor. */
static void check_product(struct moed_workspace *workspace, const struct random_tensor *tensor,
                          const struct moed_matrices *matrices, size_t tokens, unsigned top_k)
{
    const size_t rows = tensor->tensor.rows, cols = tensor->tensor.cols;
    const size_t pairs = tokens * (top_k ? top_k : 1);
    int32_t *choices = random_choices(pairs, tensor->tensor.count);
    float *x = random_inputs(tokens * cols), *y = guarded_alloc(pairs * rows);
    double *input = zeroed(cols, sizeof *input), *expected = zeroed(pairs * rows, sizeof *expected);
    const struct moed_product product = {
        matrices, tokens, top_k, tensor->tensor.count > 1 ? choices : NULL, x, y};

    assert_works(moed_multiply(workspace, &product, error));
    for (size_t pair = 0; pair < pairs; pair++) {
        for (size_t c = 0; c < cols; c++)
            input[c] = x[pair / (pairs / tokens) * cols + c];
        random_tensor_multiply(tensor, (size_t)choices[pair], input, expected + pair * rows);
    }
    assert_close(y, expected, pairs * rows, product_error(tensor->type->format),
                 tensor->type->name);
    guarded_free(x, tokens * cols);
    guarded_free(y, pairs * rows);
    free(choices);
    free(input);
    free(expected);
}

static void every_type_multiplies_like_float64(UNUSED void **state)
{
    const struct {
        size_t count, rows, cols, gap, tokens;
        unsigned top_k;
    } cases[] = {
        {1, 1, 1, 0, 300, 0},   /* the smallest matrix, and more tokens than a batch holds */
        {1, 1100, 45, 0, 1, 1}, /* one token, and several tasks of rows */
        {5, 33, 1100, 0, 9, 3}, /* long rows */
        {3, 70, 100, 6, 20, 7}, /* gaps that misalign the data, and more choices than matrices */
    };

    for (const struct block_type *type = block_types; type->name; type++) {
        for (size_t c = 0; c < COUNT_OF(cases); c++) {
            struct random_tensor tensor =
                random_tensor_create(type->name, cases[c].count, cases[c].rows,
                                     round_up(cases[c].cols, type->values), cases[c].gap);
            for (size_t i = 0; isa_available(i); i++) {
                struct moed_matrices *m = pack(&tensor.tensor, isa_name(isa_available(i)), NULL);
                struct moed_workspace *workspace = create_workspace(NULL, 2, 200);
                check_product(workspace, &tensor, m, cases[c].tokens, cases[c].top_k);
                moed_workspace_destroy(workspace);
                moed_matrices_destroy(m);
            }
            random_tensor_destroy(&tensor);
        }
    }
}

/* The caller's memory is full of junk and ends at a page that faults. */
static void packing_keeps_to_the_given_memory_and_lets_the_tensor_go(UNUSED void **state)
{
    struct moed_workspace *workspace = create_workspace(NULL, 0, 0);

    for (const struct block_type *type = block_types; type->name; type++) {
        for (size_t i = 0; isa_available(i); i++) {
            const char *isa = isa_name(isa_available(i));
            const size_t cols = round_up(77, type->values);
            struct random_tensor tensor = random_tensor_create(type->name, 3, 45, cols, 0);
            struct moed_tensor shape = {.type = type->name, .count = 3, .rows = 45, .cols = cols};
            const size_t bytes = round_up(moed_packed_bytes(&shape, isa), 64);
            float *memory = memset(guarded_alloc(bytes / sizeof(float)), 0xff, bytes);
            struct moed_matrices *matrices = pack(&tensor.tensor, isa, memory);

            assert_non_null(memchr(memory, 0, bytes)); /* the padding rows, at least */
            memset((void *)tensor.tensor.data, 0xff, cols / type->values * type->bytes * 3 * 45);
            check_product(workspace, &tensor, matrices, 8, 2);
            moed_matrices_destroy(matrices);
            guarded_free(memory, bytes / sizeof(float));
            random_tensor_destroy(&tensor);
        }
    }
    moed_workspace_destroy(workspace);
}

static void zeros_are_weights_like_any_other(UNUSED void **state)
{
    struct random_tensor tensor = random_tensor_create("F32", 3, 256, 512, 0);
    struct moed_workspace *workspace = create_workspace(NULL, 2, 0);
    const size_t values = tensor.tensor.rows * tensor.tensor.cols;
    struct moed_matrices *matrices = NULL;

    memset((float *)tensor.tensor.data + values, 0, values * sizeof(float));
    memset(tensor.values + values, 0, values * sizeof(double));
    tensor.tensor.type = "f32";
    assert_works(moed_pack(&tensor.tensor, NULL, &matrices, error));
    check_product(workspace, &tensor, matrices, 6, 2);
    moed_matrices_destroy(matrices);
    moed_workspace_destroy(workspace);
    random_tensor_destroy(&tensor);
}

/* The hash of "foobar" is one of FNV-1a's published test vectors. */
static void a_fingerprint_hashes_the_start_of_each_matrix(UNUSED void **state)
{
    struct moed_tensor three = {NULL, "F16", 3, 1, 1, "fo..ob..ar", .stride = 4};
    uint8_t bytes[2][400] = {0};
    struct moed_tensor two = {NULL, "F32", 2, 10, 10, .data = bytes};
    const uint64_t before = moed_fingerprint(&two);

    assert_int_equal(moed_fingerprint(&three), 0x85944171f73967e8);
    bytes[1][256] = 1;
    assert_int_equal(moed_fingerprint(&two), before);
    bytes[1][255] = 1;
    assert_int_not_equal(moed_fingerprint(&two), before);
    two.data = NULL;
    assert_int_equal(moed_fingerprint(&two), 0);
}

/* Layers from matrices ----------------------------------------------------------------------- */

struct subject {
    struct reference reference;
    struct moed_matrices *matrices[MOED_PROJECTION_COUNT];
    struct moed_linear linears[MOED_PROJECTION_COUNT];
    struct moed_layer *layer;
};

static struct subject create_subject(struct reference_options options, const char *isa)
{
    struct subject s = {.reference = reference_create(options)};
    const struct reference *r = &s.reference;

    for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
        s.matrices[p] = r->tensors[p].values ? pack(&r->tensors[p].tensor, isa, NULL) : NULL;
        s.linears[p] = (struct moed_linear){s.matrices[p], r->biases[p], r->scales[p]};
    }
    if (options.fused)
        s.linears[MOED_GATE] = s.linears[MOED_UP];
    assert_works(moed_layer_create(s.linears, &s.layer, error));
    return s;
}

static void destroy_subject(struct subject *s)
{
    moed_layer_destroy(s->layer);
    for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++)
        moed_matrices_destroy(s->matrices[p]);
    reference_destroy(&s->reference);
}

static const struct reference_options usual = {6, 96, 64, .types = {"Q8_0", "BF16", "F16"}};

/* What a span asks for. The first three are MOED_PROJECT, with that enum moed_projection. */
enum ask { MERGED = MOED_PROJECTION_COUNT, UNMERGED, REQUEST_COUNT };

/* A span of random tokens, experts and weights, with room for its results. */
static struct moed_span create_span(const struct reference *r, unsigned request, size_t tokens,
                                    unsigned top_k, const struct moed_activation *activation)
{
    struct moed_span span = {
        .operation = request < MERGED ? MOED_PROJECT : MOED_EXPERTS,
        .projection = request < MERGED ? request : MOED_GATE,
        .tokens = tokens,
        .top_k = top_k,
        .experts = random_choices(tokens * top_k, r->options.count),
        .weights = request == MERGED ? random_inputs(tokens * top_k) : NULL,
        .activation = activation,
    };

    span.x = random_inputs(tokens * reference_inputs(r, &span));
    span.y = guarded_alloc(tokens * reference_outputs(r, &span));
    return span;
}

static void destroy_span(const struct reference *r, const struct moed_span *span)
{
    guarded_free((float *)span->x, span->tokens * reference_inputs(r, span));
    guarded_free(span->y, span->tokens * reference_outputs(r, span));
    if (span->weights)
        guarded_free(span->weights, span->tokens * span->top_k);
    free(span->experts);
}

/* Compares a span that has run with the reference. */
static void check_span(const struct reference *r, const struct moed_span *span)
{
    double *expected = reference_run(r, span);
    char what[128];

    snprintf(what, sizeof what, "operation %d, %zu tokens, top-%u of [%zu, %zu, %zu] %s",
             span->operation, span->tokens, span->top_k, r->options.count, r->options.d_hidden,
             r->options.d_model, r->options.types[MOED_UP]);
    assert_int_equal(span->overflow, span->tokens);
    assert_close(span->y, expected, span->tokens * reference_outputs(r, span),
                 reference_error(r, span), what);
    free(expected);
}

static void check_request(struct moed_workspace *workspace, const struct moed_layer *layer,
                          const struct reference *r, unsigned request, size_t tokens,
                          unsigned top_k, const struct moed_activation *activation)
{
    struct moed_span span = create_span(r, request, tokens, top_k, activation);

    assert_works(moed_run(workspace, layer, &span, 1, error));
    check_span(r, &span);
    destroy_span(r, &span);
}

static void every_kind_of_layer_matches_float64(UNUSED void **state)
{
    const struct reference_options kinds[] = {
        {4, 45, 37, .types = {"F32", "F32", "F32"}},
        {4, 45, 37, {"F32", "F32", "F32"}, .biased = true, .scaled = true},
        {3, 45, 64, {"F32", "F32", "F32"}, .fused = true, .biased = true, .scaled = true},
        {3, 600, 37, {NULL, "F32", "F16"}, .biased = true},
        {1, 70, 96, {"BF16", "BF16", "BF16"}, .fused = true},
        {3, 64, 32, {"MXFP4", "MXFP4", "MXFP4"}, .fused = true, .biased = true},
        {3, 256, 256, {"Q4_K", "Q4_0", "Q6_K"}, .scaled = true},
    };

    for (size_t k = 0; k < COUNT_OF(kinds); k++) {
        for (size_t i = 0; isa_available(i); i++) {
            struct subject s = create_subject(kinds[k], isa_name(isa_available(i)));
            struct moed_workspace *workspace = create_workspace(NULL, 2, 0);
            for (unsigned request = !kinds[k].types[MOED_GATE]; request < REQUEST_COUNT; request++)
                check_request(workspace, s.layer, &s.reference, request, 11,
                              kinds[k].count > 1 ? 2 : 1, &silu);
            moed_workspace_destroy(workspace);
            destroy_subject(&s);
        }
    }
}

static void a_layer_copies_its_biases_and_scales(UNUSED void **state)
{
    struct subject s = create_subject(
        (struct reference_options){2, 40, 40, {NULL, "F32", "F32"}, .biased = true, .scaled = true},
        NULL);
    struct moed_workspace *workspace = create_workspace(NULL, 1, 0);
    float biases[2 * 40], scales[2];

    s.linears[MOED_UP].biases = memcpy(biases, s.linears[MOED_UP].biases, sizeof biases);
    s.linears[MOED_UP].scales = memcpy(scales, s.linears[MOED_UP].scales, sizeof scales);
    moed_layer_destroy(s.layer);
    assert_works(moed_layer_create(s.linears, &s.layer, error));
    memset(biases, 0xff, sizeof biases);
    memset(scales, 0xff, sizeof scales);
    check_request(workspace, s.layer, &s.reference, MERGED, 8, 2, &silu);
    moed_workspace_destroy(workspace);
    destroy_subject(&s);
}

/* Each of the first spans has an activation of its own. The others ask for something different
 * each, with one activation, so that they share batches. */
static void one_call_takes_spans_of_every_kind(UNUSED void **state)
{
    struct subject s =
        create_subject((struct reference_options){5, 50, 40, .types = {"F32", "F32", "F32"}}, NULL);
    struct moed_workspace *workspace = create_workspace(NULL, 2, 16);
    struct moed_activation activations[MOED_FUNCTION_COUNT + 3] = {
        {MOED_SWISH, .beta = 1.702F},
        {MOED_SWISH, 1.702F, .limit = 0.5F},
        {MOED_SWISH, 1.702F, 0.5F, .up_offset = 1}};
    struct moed_span spans[COUNT_OF(activations) + 2 * REQUEST_COUNT];

    for (enum moed_function f = 0; f <= MOED_IDENTITY; f++)
        activations[3 + f] = (struct moed_activation){f, .beta = 1};
    for (unsigned i = 0; i < COUNT_OF(spans); i++)
        spans[i] = i < COUNT_OF(activations)
                       ? create_span(&s.reference, MERGED, 5, 2, &activations[i])
                       : create_span(&s.reference, i % REQUEST_COUNT, i - 5, 1 + i % 4, &silu);
    assert_works(moed_run(workspace, s.layer, spans, COUNT_OF(spans), error));
    for (size_t i = 0; i < COUNT_OF(spans); i++) {
        check_span(&s.reference, &spans[i]);
        destroy_span(&s.reference, &spans[i]);
    }
    moed_workspace_destroy(workspace);
    destroy_subject(&s);
}

/* Runs a span again in that workspace, whole and then as two slices, and expects the same bits. A
 * span whose x and y have one shape runs in place. */
static void check_repeatable(struct moed_workspace *workspace, const struct subject *s,
                             const struct moed_span *span)
{
    const struct moed_layer_info widths = {.d_model = s->reference.options.d_model,
                                           .d_hidden = s->reference.options.d_hidden};
    const size_t count = span->tokens * reference_outputs(&s->reference, span), cut = 7;
    struct moed_span again = *span;

    again.y = guarded_alloc(count);
    for (size_t pieces = 1; pieces <= 2; pieces++) {
        memset(again.y, 0xff, count * sizeof *again.y);
        if (span->weights)
            again.x = memcpy(again.y, span->x, count * sizeof *again.y);
        struct moed_span slices[] = {moed_slice(&widths, &again, cut, again.tokens - cut),
                                     moed_slice(&widths, &again, 0, cut)};
        assert_works(moed_run(workspace, s->layer, pieces == 1 ? &again : slices, pieces, error));
        assert_memory_equal(again.y, span->y, count * sizeof *again.y);
    }
    guarded_free(again.y, count);
}

static void batch_sizes_and_threads_change_no_bit(UNUSED void **state)
{
    const size_t batch_tokens[] = {1, 97, 512};
    const unsigned threads[] = {1, 5, 2};
    struct subject s = create_subject(usual, NULL);
    struct moed_workspace *roomy = create_workspace(NULL, 1, 1000);

    for (unsigned request = 0; request < REQUEST_COUNT; request++) {
        struct moed_span span = create_span(&s.reference, request, 600, 3, &silu);
        assert_works(moed_run(roomy, s.layer, &span, 1, error));
        check_span(&s.reference, &span);
        for (size_t b = 0; b < COUNT_OF(batch_tokens); b++) {
            struct moed_workspace *workspace = create_workspace(NULL, 1, batch_tokens[b]);
            for (size_t t = 0; t <= b; t++) {
                assert_works(moed_workspace_set_threads(workspace, threads[t], error));
                check_repeatable(workspace, &s, &span);
            }
            moed_workspace_destroy(workspace);
        }
        destroy_span(&s.reference, &span);
    }
    moed_workspace_destroy(roomy);
    destroy_subject(&s);
}

static void y_may_overlap_x_in_any_way_within_one_batch(UNUSED void **state)
{
    struct subject s = create_subject(usual, NULL);
    struct moed_workspace *workspace = create_workspace(NULL, 2, 0);
    const size_t inputs = 200 * usual.d_model, shift = 10;

    for (unsigned request = 0; request < REQUEST_COUNT; request++) {
        struct moed_span span = create_span(&s.reference, request, 200, 2, &silu), shifted = span;
        const size_t outputs = span.tokens * reference_outputs(&s.reference, &span);
        float *both = zeroed(shift + max_size(inputs, outputs), sizeof *both);

        shifted.x = memcpy(both, span.x,
                           span.tokens * reference_inputs(&s.reference, &span) * sizeof *both);
        shifted.y = both + shift;
        assert_works(moed_run(workspace, s.layer, &span, 1, error));
        assert_works(moed_run(workspace, s.layer, &shifted, 1, error));
        assert_memory_equal(shifted.y, span.y, outputs * sizeof *both);
        free(both);
        destroy_span(&s.reference, &span);
    }
    moed_workspace_destroy(workspace);
    destroy_subject(&s);
}

static struct reference_options random_options(void)
{
    const char *const types[] = {"F32", "BF16", "Q8_0", "Q4_0"};
    struct reference_options o = {
        .count = 1 + random_below(random_below(4) ? 4 : 40),
        .d_model = 32 + 32 * random_below(random_below(4) ? 3 : 20),
        .d_hidden = 32 + 32 * random_below(3),
        .fused = random_below(4) == 0,
        .biased = random_below(2),
    };

    o.count = o.d_model > 200 ? min_size(o.count, 3) : o.count;
    for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++)
        o.types[p] = types[random_below(COUNT_OF(types))];
    return o;
}

/* A workspace serves ten layers, and a bare product after each. They differ in shape, types,
 * instruction set, top_k and threads. */
static void a_workspace_grows_to_whatever_it_meets(UNUSED void **state)
{
    for (int round = 0; round < 8; round++) {
        struct moed_workspace *workspace = create_workspace(NULL, 1, 1 + random_below(40));
        for (int i = 0; i < 10; i++) {
            struct subject s = create_subject(random_options(), random_isa());
            unsigned top_k = 1 + random_below((unsigned)min_size(s.reference.options.count, 6));
            assert_works(moed_workspace_set_threads(workspace, 1 + random_below(6), error));
            check_request(workspace, s.layer, &s.reference, random_below(REQUEST_COUNT),
                          16 + random_below(30), top_k, &silu);
            check_product(workspace, &s.reference.tensors[MOED_DOWN], s.matrices[MOED_DOWN],
                          8 + random_below(30), top_k);
            destroy_subject(&s);
        }
        moed_workspace_destroy(workspace);
    }
}

struct caller {
    pthread_t thread;
    const struct moed_layer *layer;
    struct moed_workspace *workspace;
    struct moed_span span;
    int status;
};

static void *call_often(void *argument)
{
    struct caller *c = argument;
    char own_error[MOED_ERROR_BYTES];

    for (int i = 0; i < 5 && c->status == MOED_OK; i++)
        c->status = moed_run(c->workspace, c->layer, &c->span, 1, own_error);
    return NULL;
}

static void threads_share_a_layer_but_no_workspace(UNUSED void **state)
{
    struct subject s = create_subject(usual, NULL);
    struct caller callers[3];

    for (unsigned i = 0; i < COUNT_OF(callers); i++) {
        callers[i] =
            (struct caller){.layer = s.layer,
                            .workspace = create_workspace(NULL, 2, 0),
                            .span = create_span(&s.reference, MOED_DOWN + i, 50, 2, &silu)};
        assert_int_equal(pthread_create(&callers[i].thread, NULL, call_often, &callers[i]), 0);
    }
    for (size_t i = 0; i < COUNT_OF(callers); i++) {
        assert_int_equal(pthread_join(callers[i].thread, NULL), 0);
        assert_int_equal(callers[i].status, MOED_OK);
        check_span(&s.reference, &callers[i].span);
        destroy_span(&s.reference, &callers[i].span);
        moed_workspace_destroy(callers[i].workspace);
    }
    destroy_subject(&s);
}

/* Tokens 21 and 30 are not finite, and lie in the third and fourth batches. */
static void an_overflow_names_its_token_and_spares_the_others(UNUSED void **state)
{
    struct subject s = create_subject(usual, NULL);
    struct moed_workspace *workspace = create_workspace(NULL, 2, 8);

    for (unsigned request = 0; request < REQUEST_COUNT; request++) {
        struct moed_span span = create_span(&s.reference, request, 40, 2, &silu), wild = span;
        const size_t inputs = reference_inputs(&s.reference, &span);
        const size_t outputs = reference_outputs(&s.reference, &span);

        assert_works(moed_run(workspace, s.layer, &span, 1, error));
        ((float *)span.x)[21 * inputs + 5] = NAN;
        ((float *)span.x)[30 * inputs] = INFINITY;
        wild.y = zeroed(span.tokens * outputs, sizeof *wild.y);
        assert_refused(moed_run(workspace, s.layer, &wild, 1, error), MOED_ERR_OVERFLOW,
                       "token 21");
        assert_int_equal(wild.overflow, 21);
        for (size_t t = 0; t < span.tokens; t++)
            if (t != 21 && t != 30)
                assert_memory_equal(wild.y + t * outputs, span.y + t * outputs,
                                    outputs * sizeof *wild.y);
        if (request < MERGED) {
            struct moed_product product = {s.matrices[request], 40,     2,
                                           span.experts,        span.x, wild.y};
            assert_refused(moed_multiply(workspace, &product, error), MOED_ERR_OVERFLOW,
                           "token 21");
        }
        free(wild.y);
        destroy_span(&s.reference, &span);
    }
    moed_workspace_destroy(workspace);
    destroy_subject(&s);
}

/* Models from files -------------------------------------------------------------------------- */

enum { EXPERTS = 5, D_MODEL = 72, D_HIDDEN = 40, TOP_K = 2, TOKENS = 50, LAYER = 1 };

/* The model in the scratch folder is a Mixtral of two layers, which have these same weights. */
static struct reference mixtral;
static struct random_tensor router;

/* Adds a tensor's nth matrix to the header and the data of a safetensors file. */
static void add_matrix(FILE *header, FILE *data, const char *name, const struct random_tensor *t,
                       size_t nth)
{
    const size_t bytes = t->tensor.rows * t->tensor.cols * t->type->bytes, at = (size_t)ftell(data);

    fprintf(header, "%c\"%s\":{\"dtype\":\"%s\",\"shape\":[%zu,%zu],\"data_offsets\":[%zu,%zu]}",
            at ? ',' : '{', name, t->type->name, t->tensor.rows, t->tensor.cols, at, at + bytes);
    fwrite((const char *)t->tensor.data + nth * bytes, 1, bytes, data);
}

static void write_weights(FILE *file)
{
    const char *const names[MOED_PROJECTION_COUNT] = {"w1", "w3", "w2"};
    char *header_bytes, *data_bytes, name[128];
    size_t header_size, data_size;
    FILE *header = open_memstream(&header_bytes, &header_size);
    FILE *data = open_memstream(&data_bytes, &data_size);

    for (int layer = 0; layer < 2; layer++) {
        int stem = sprintf(name, "model.layers.%d.block_sparse_moe.", layer);
        sprintf(name + stem, "gate.weight");
        add_matrix(header, data, name, &router, 0);
        for (size_t e = 0; e < EXPERTS; e++) {
            for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
                sprintf(name + stem, "experts.%zu.%s.weight", e, names[p]);
                add_matrix(header, data, name, &mixtral.tensors[p], e);
            }
        }
    }
    fputc('}', header);
    fclose(header);
    fclose(data);
    fwrite(&(uint64_t){header_size}, sizeof(uint64_t), 1, file);
    fwrite(header_bytes, 1, header_size, file);
    fwrite(data_bytes, 1, data_size, file);
    free(header_bytes);
    free(data_bytes);
}

static int write_mixtral(void **state)
{
    const char config[] = "{\"model_type\": \"mixtral\", \"num_hidden_layers\": 2, "
                          "\"hidden_size\": 72, \"intermediate_size\": 40, "
                          "\"num_local_experts\": 5, \"num_experts_per_tok\": 2}";

    mixtral = reference_create(
        (struct reference_options){EXPERTS, D_MODEL, D_HIDDEN, .types = {"F32", "F32", "F32"}});
    router = random_tensor_create("F32", 1, EXPERTS, D_MODEL, 0);
    assert_int_equal(scratch_create(state), 0);
    scratch_write("config.json", config, strlen(config));

    FILE *file = fopen(scratch_path("model.safetensors"), "wb");
    assert_non_null(file);
    write_weights(file);
    return fclose(file);
}

static int remove_mixtral(void **state)
{
    reference_destroy(&mixtral);
    random_tensor_destroy(&router);
    return scratch_remove(state);
}

static struct moed_model *open_mixtral(const char *layers, enum moed_weights weights)
{
    struct moed_options options = {scratch_path(""), layers, .weights = weights};
    struct moed_model *model = NULL;

    assert_works(moed_open(&options, &model, error));
    return model;
}

static void a_model_describes_itself(UNUSED void **state)
{
    struct moed_model *model = open_mixtral("1", MOED_WEIGHTS_STORED);
    const struct moed_model_info *info = moed_describe(model);
    const struct moed_layer_info *layer = moed_find_layer(model, LAYER);

    assert_string_equal(moed_version(), MOED_VERSION);
    assert_string_equal(moed_activation_name(MOED_SWISH, true), "swiglu");
    assert_string_equal(moed_weights_names[MOED_WEIGHTS_Q4], "q4");
    assert_string_equal(info->model_type, "mixtral");
    assert_true(info->d_model == D_MODEL && !info->random_weights && info->open_files == 1);
    assert_true(info->layer_count == 1 && info->servable_count == 2 && info->servable[1] == 1);
    assert_true(strncmp(info->kernels[0], "f32/", 4) == 0 && !info->kernels[1]);
    assert_ptr_equal(layer, info->layers);
    assert_null(moed_find_layer(model, 0));
    assert_true(layer->index == LAYER && layer->experts == EXPERTS && layer->top_k == TOP_K);
    assert_true(layer->d_hidden == D_HIDDEN && layer->shared_d_hidden == 0 && layer->gated);
    assert_true(layer->max_top_k == EXPERTS && !layer->experts_only);
    assert_string_equal(layer->format, "f32");

    assert_works(moed_load(model, 0, NULL, NULL, error));
    for (enum moed_projection p = 0; p < MOED_PROJECTION_COUNT; p++) {
        assert_int_equal(layer->projections[p].matrix,
                         moed_fingerprint(&mixtral.tensors[p].tensor));
        assert_true(layer->projections[p].bias == 0 && layer->projections[p].scale == 0);
    }

    struct moed_model *other = open_mixtral("1", MOED_WEIGHTS_Q8);
    assert_works(moed_load(other, 1, NULL, NULL, error));
    assert_string_equal(moed_describe(other)->layers->format, "q8_0");
    assert_true(strlen(layer->etag) >= 16 && strlen(layer->fingerprint) >= 16);
    assert_string_equal(moed_describe(other)->layers->etag, layer->etag);
    assert_string_equal(moed_describe(other)->layers->fingerprint, layer->fingerprint);
    moed_close(other);
    moed_close(model);
}

static void an_estimate_is_what_opening_that_way_gives(UNUSED void **state)
{
    struct moed_model *model = open_mixtral(NULL, MOED_WEIGHTS_STORED);
    struct moed_scenario scenario = {.first_layer = 1, .layer_count = 1};
    struct moed_memory memory;

    for (; scenario.weights < MOED_WEIGHTS_COUNT; scenario.weights++) {
        struct moed_model *opened = open_mixtral("1", scenario.weights);
        assert_works(moed_estimate(model, &scenario, &memory, error));
        assert_int_equal(memory.weight_bytes, moed_describe(opened)->weight_bytes);
        assert_true(memory.weight_bytes > EXPERTS * 3 * D_MODEL * D_HIDDEN / 2);
        assert_true(memory.scratch_bytes > 0);
        assert_true(memory.total_bytes >= memory.weight_bytes + memory.scratch_bytes);
        moed_close(opened);
    }
    assert_refused(moed_estimate(model, &scenario, &memory, error), MOED_ERR_USAGE, "weights");
    scenario = (struct moed_scenario){.first_layer = 1, .layer_count = 2};
    assert_refused(moed_estimate(model, &scenario, &memory, error), MOED_ERR_USAGE, "2 chosen");
    moed_close(model);
}

struct hearing {
    pthread_t thread;
    size_t calls, bytes;
    bool cancels, disorderly;
};

static bool listen_to_load(void *context, size_t bytes_done)
{
    struct hearing *l = context;

    l->disorderly |= bytes_done < l->bytes || !pthread_equal(l->thread, pthread_self());
    l->calls++;
    l->bytes = bytes_done;
    return !l->cancels;
}

static void a_load_reports_its_progress_and_can_be_cancelled(UNUSED void **state)
{
    for (int cancels = 0; cancels <= 1; cancels++) {
        struct moed_model *model = open_mixtral(NULL, MOED_WEIGHTS_STORED);
        struct hearing listener = {pthread_self(), .cancels = cancels};

        assert_int_equal(moed_load(model, 1, listen_to_load, &listener, error),
                         cancels ? MOED_ERR_CANCELLED : MOED_OK);
        assert_true(listener.calls > 0 && !listener.disorderly);
        assert_true(listener.bytes <= moed_describe(model)->weight_bytes);
        moed_close(model);
    }
}

/* Mixtral takes the top_k largest logits, and weighs their experts by a softmax over only those. */
static void check_routing(const struct moed_span *span)
{
    for (size_t t = 0; t < span->tokens; t++) {
        double x[D_MODEL], logits[EXPERTS], scores[EXPERTS], sum = 0;
        for (size_t i = 0; i < D_MODEL; i++)
            x[i] = span->x[t * D_MODEL + i];
        random_tensor_multiply(&router, 0, x, logits);
        for (size_t e = 0; e < EXPERTS; e++) {
            assert_true(!span->logits || fabs(span->logits[t * EXPERTS + e] - logits[e]) <
                                             1e-5 * (1 + fabs(logits[e])));
            logits[e] = span->excluded && span->excluded[e] ? -INFINITY : logits[e];
        }
        for (size_t k = 0; k < span->top_k; k++) {
            size_t best = 0;
            for (size_t e = 0; e < EXPERTS; e++)
                best = logits[e] > logits[best] ? e : best;
            assert_int_equal(span->experts[t * span->top_k + k], best);
            sum += scores[k] = exp(logits[best]);
            logits[best] = -INFINITY;
        }
        for (size_t k = 0; k < span->top_k; k++)
            assert_true(fabs(span->weights[t * span->top_k + k] - scores[k] / sum) < 1e-6);
    }
}

/* The span runs with the model's own activation, and the reference is told that this is SiLU. */
static void check_own_activation(struct moed_workspace *workspace, const struct moed_layer *layer,
                                 struct moed_span span)
{
    const unsigned top_k = span.top_k;

    span.top_k = top_k == TOP_K ? 0 : top_k;
    assert_works(moed_run(workspace, layer, &span, 1, error));
    span.top_k = top_k;
    span.activation = &silu;
    if (span.operation != MOED_ROUTE)
        check_span(&mixtral, &span);
}

static void a_loaded_layer_does_every_operation(UNUSED void **state)
{
    const struct moed_activation clamped = {MOED_GELU, 0, 0.5F, .up_offset = 1};
    struct moed_model *model = open_mixtral(NULL, MOED_WEIGHTS_STORED);
    struct moed_workspace *workspace = create_workspace(model, 2, 16);
    const struct moed_layer *layer = moed_find_layer(model, LAYER)->handle;

    assert_works(moed_load(model, 2, NULL, NULL, error));
    for (unsigned top_k = 1; top_k <= EXPERTS; top_k++) {
        for (enum moed_operation op = MOED_FORWARD; op <= MOED_ROUTE; op++) {
            struct moed_span span = create_span(&mixtral, MERGED, TOKENS, top_k, NULL);
            span.operation = op;
            check_own_activation(workspace, layer, span);
            check_routing(&span);
            assert_true(op == MOED_FORWARD || span.y[0] == 0);
            destroy_span(&mixtral, &span);
        }
        for (unsigned request = 0; request < REQUEST_COUNT; request++) {
            struct moed_span span = create_span(&mixtral, request, TOKENS, top_k, NULL);
            check_own_activation(workspace, layer, span);
            destroy_span(&mixtral, &span);
            check_request(workspace, layer, &mixtral, request, TOKENS, top_k, &clamped);
        }
    }

    struct moed_span routed = create_span(&mixtral, MERGED, TOKENS, TOP_K, NULL);
    const float given = routed.weights[0] = -3;
    routed.operation = MOED_FORWARD;
    routed.routed = true;
    check_own_activation(workspace, layer, routed);
    assert_true(routed.weights[0] == given);
    destroy_span(&mixtral, &routed);
    moed_workspace_destroy(workspace);
    moed_close(model);
}

static void a_span_may_ask_for_logits_and_exclude_experts(UNUSED void **state)
{
    struct moed_model *model = open_mixtral(NULL, MOED_WEIGHTS_STORED);
    struct moed_workspace *workspace = create_workspace(model, 2, 16);
    const struct moed_layer *layer = moed_find_layer(model, LAYER)->handle;
    struct moed_span span = create_span(&mixtral, MERGED, TOKENS, TOP_K, NULL);
    float logits[TOKENS * EXPERTS];

    assert_works(moed_load(model, 2, NULL, NULL, error));
    span.logits = logits;
    span.excluded = (bool[EXPERTS]){[1] = true, [4] = true};
    assert_int_equal(moed_max_top_k(layer, span.excluded), 3);
    assert_refused(moed_run(workspace, layer, &span, 1, error), MOED_ERR_USAGE, "no router");
    for (span.operation = MOED_FORWARD; span.operation <= MOED_ROUTE; span.operation++) {
        memset(logits, 0, sizeof logits);
        check_own_activation(workspace, layer, span);
        check_routing(&span);
    }
    span.operation = MOED_ROUTE;
    span.excluded = (bool[EXPERTS]){true, true, true, true};
    assert_refused(moed_run(workspace, layer, &span, 1, error), MOED_ERR_USAGE, "as few as 1");
    destroy_span(&mixtral, &span);
    moed_workspace_destroy(workspace);
    moed_close(model);
}

/* Bad arguments ------------------------------------------------------------------------------ */

static void bad_options_are_refused(UNUSED void **state)
{
    const struct {
        struct moed_options options;
        int status;
        const char *text;
    } cases[] = {
        {{.model = "preset:nothing"}, MOED_ERR_USAGE, "nothing"},
        {{.model = "tests/no-such-folder"}, MOED_ERR_NOT_FOUND, "no-such-folder"},
        {{.model = "Makefile"}, MOED_ERR_INVALID, "Makefile"},
        {{.layers = "one"}, MOED_ERR_USAGE, "one"},
        {{.isa = "mmx"}, MOED_ERR_USAGE, "portable"},
        {{.weights = MOED_WEIGHTS_COUNT}, MOED_ERR_USAGE, "moed_weights"},
    };
    struct moed_workspace *workspace = NULL;
    struct moed_model *model = NULL;

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_refused(moed_open(&cases[i].options, &model, error), cases[i].status, cases[i].text);
        assert_null(model);
    }
    assert_refused(moed_workspace_create(NULL, MOED_MAX_THREADS + 1, 0, &workspace, error),
                   MOED_ERR_USAGE, "4097 threads");
    assert_refused(moed_workspace_create(NULL, 0, MOED_MAX_BATCH_TOKENS + 1, &workspace, error),
                   MOED_ERR_USAGE, "65537 tokens");
    moed_workspace_destroy(workspace);
    moed_matrices_destroy(NULL);
    moed_layer_destroy(NULL);
    moed_close(NULL);

    assert_works(moed_open(NULL, &model, error));
    workspace = create_workspace(model, 1, 1);
    assert_refused(moed_workspace_set_threads(workspace, -1U, error), MOED_ERR_USAGE, "threads");
    assert_refused(moed_run(workspace, NULL, NULL, 0, error), MOED_ERR_USAGE, "NULL");
    assert_refused(moed_run(workspace, moed_find_layer(model, 0)->handle, NULL, 0, error),
                   MOED_ERR_USAGE, "not been loaded");
    assert_refused(moed_load(model, -1U, NULL, NULL, error), MOED_ERR_USAGE, "threads");
    assert_works(moed_load(model, 1, NULL, NULL, error));
    assert_refused(moed_load(model, 1, NULL, NULL, error), MOED_ERR_USAGE, "before");
    assert_works(moed_run(workspace, moed_find_layer(model, 0)->handle, NULL, 0, error));
    moed_workspace_destroy(workspace);
    moed_close(model);
}

static void bad_tensors_are_refused(UNUSED void **state)
{
    static _Alignas(64) float data[2048] = {[1024] = NAN};
    const struct {
        struct moed_tensor tensor;
        int status;
        const char *text;
    } cases[] = {
        {{"w", "I64", 1, 1, 1, data, 0}, MOED_ERR_INVALID, "w is stored as I64"},
        {{"w", NULL, 1, 1, 1, data, 0}, MOED_ERR_INVALID, "no type"},
        {{"w", "Q8_0", 1, 1, 33, data, 0}, MOED_ERR_INVALID, "blocks of 32"},
        {{"w", "F32", 0, 1, 1, data, 0}, MOED_ERR_TOO_LARGE, "[0, 1, 1]"},
        {{"w", "F32", MOED_MAX_EXPERTS + 1, 1, 1, data, 0}, MOED_ERR_TOO_LARGE, "[4097, 1, 1]"},
        {{"w", "F32", 1, MOED_MAX_WIDTH + 1, 1, data, 0}, MOED_ERR_TOO_LARGE, "[1, 1048577, 1]"},
        {{"w", "F32", 1, 1, SIZE_MAX, data, 0}, MOED_ERR_TOO_LARGE, "shape"},
    };
    struct moed_tensor tensor = {"w", "F32", 1, 2, 2, data + 1024, 0};
    struct moed_matrices *m = NULL;

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_refused(moed_pack(&cases[i].tensor, NULL, &m, error), cases[i].status,
                       cases[i].text);
        assert_null(m);
        assert_int_equal(moed_packed_bytes(&cases[i].tensor, NULL), 0);
        assert_int_equal(moed_fingerprint(&cases[i].tensor), 0);
    }
    assert_refused(moed_pack(&tensor, NULL, &m, error), MOED_ERR_INVALID, "tensor w");
    assert_refused(moed_pack(&tensor, &(struct moed_packing){.memory = data + 1}, &m, error),
                   MOED_ERR_USAGE, "aligned to 64");
    assert_refused(moed_pack(&tensor, &(struct moed_packing){.isa = "mmx"}, &m, error),
                   MOED_ERR_USAGE, "mmx");
    assert_int_equal(moed_packed_bytes(&tensor, "mmx"), 0);
    tensor.data = NULL;
    assert_refused(moed_pack(&tensor, NULL, &m, error), MOED_ERR_USAGE, "data");
    assert_null(m);
}

static void check_misfit(const struct moed_matrices *gate, const struct moed_matrices *up,
                         const struct moed_matrices *down, const char *text)
{
    const struct moed_linear linears[] = {{.matrices = gate}, {.matrices = up}, {.matrices = down}};
    struct moed_layer *layer = NULL;

    assert_refused(moed_layer_create(linears, &layer, error), MOED_ERR_USAGE, text);
    assert_null(layer);
}

static void matrices_that_do_not_fit_make_no_layer(UNUSED void **state)
{
    struct reference_options fewer = usual;
    fewer.count--;
    struct subject s = create_subject(usual, NULL), other = create_subject(fewer, NULL);
    struct moed_matrices *up = s.matrices[MOED_UP], *down = s.matrices[MOED_DOWN];

    check_misfit(NULL, NULL, down, "needs up and down");
    check_misfit(NULL, up, NULL, "needs up and down");
    check_misfit(NULL, down, down, "down is [6, 96, 64], so up must be [6, 64, 96]");
    check_misfit(other.matrices[MOED_GATE], up, down, "gate must be [6, 64, 96]");
    check_misfit(up, up, down, "must be");
    check_misfit(down, down, up, "multiple of 64");
    if (isa_available(1)) {
        struct moed_matrices *slow = pack(&s.reference.tensors[MOED_UP].tensor, "portable", NULL);
        check_misfit(NULL, slow, down, "one instruction set");
        moed_matrices_destroy(slow);
    }
    destroy_subject(&other);
    destroy_subject(&s);
}

/* Each bad span follows a good one, which must not run either. */
static void nothing_runs_if_one_span_is_wrong(UNUSED void **state)
{
    struct subject s =
        create_subject((struct reference_options){3, 8, 8, .types = {NULL, "F32", "F32"}}, NULL);
    struct moed_workspace *ws = create_workspace(NULL, 1, 1);
    const struct moed_span good = create_span(&s.reference, MERGED, 4, 1, &silu);
    struct moed_span spans[2];

#define assert_wrong(change, text)                                                    \
    do {                                                                              \
        struct moed_span *span = &spans[1];                                           \
        spans[0] = spans[1] = good;                                                   \
        (change);                                                                     \
        assert_refused(moed_run(ws, s.layer, spans, 2, error), MOED_ERR_USAGE, text); \
        assert_true(good.y[0] == 0);                                                  \
    } while (0)

    assert_wrong(span->operation = MOED_FORWARD, "no router");
    assert_wrong(span->operation = MOED_ROUTE, "no router");
    assert_wrong(span->operation = MOED_PROJECT + 1, "moed_operation");
    assert_wrong(span->operation = MOED_PROJECT, "no projection 0");
    assert_wrong((span->operation = MOED_PROJECT, span->projection = 3), "no projection 3");
    assert_wrong(span->top_k = 4, "at most 3");
    assert_wrong(span->x = NULL, "x is NULL");
    assert_wrong(span->y = NULL, "y is NULL");
    assert_wrong(span->experts = NULL, "experts is NULL");
    assert_wrong(span->experts = ((int32_t[]){0, 1, 2, 3}), "expert 3");
    assert_wrong(span->experts = ((int32_t[]){0, 1, 2, -1}), "expert -1");
    assert_wrong(span->activation = NULL, "need an activation");
    assert_wrong(span->activation = &(struct moed_activation){.function = 99}, "known function");
    assert_wrong(span->activation = &(struct moed_activation){.beta = NAN}, "finite beta");
    assert_wrong(span->activation = &(struct moed_activation){.limit = -1}, "not negative");

    struct moed_product product = {s.matrices[MOED_UP], 1, 1, NULL, good.x, good.y};
    assert_refused(moed_multiply(ws, &product, error), MOED_ERR_USAGE, "needs choices");
    product.choices = (int32_t[]){3};
    assert_refused(moed_multiply(ws, &product, error), MOED_ERR_USAGE, "expert 3");
    product.x = NULL;
    assert_refused(moed_multiply(ws, &product, error), MOED_ERR_USAGE, "x and y");
    product.tokens = 0;
    assert_works(moed_multiply(ws, &product, error));
    spans[0] = (struct moed_span){MOED_EXPERTS, .activation = &silu};
    assert_works(moed_run(ws, s.layer, spans, 1, error));
    assert_true(good.y[0] == 0);

    destroy_span(&s.reference, &good);
    moed_workspace_destroy(ws);
    destroy_subject(&s);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_multiplies_like_float64),
        cmocka_unit_test(packing_keeps_to_the_given_memory_and_lets_the_tensor_go),
        cmocka_unit_test(zeros_are_weights_like_any_other),
        cmocka_unit_test(a_fingerprint_hashes_the_start_of_each_matrix),
        cmocka_unit_test(every_kind_of_layer_matches_float64),
        cmocka_unit_test(a_layer_copies_its_biases_and_scales),
        cmocka_unit_test(one_call_takes_spans_of_every_kind),
        cmocka_unit_test(batch_sizes_and_threads_change_no_bit),
        cmocka_unit_test(y_may_overlap_x_in_any_way_within_one_batch),
        cmocka_unit_test(a_workspace_grows_to_whatever_it_meets),
        cmocka_unit_test(threads_share_a_layer_but_no_workspace),
        cmocka_unit_test(an_overflow_names_its_token_and_spares_the_others),
        cmocka_unit_test(a_model_describes_itself),
        cmocka_unit_test(an_estimate_is_what_opening_that_way_gives),
        cmocka_unit_test(a_load_reports_its_progress_and_can_be_cancelled),
        cmocka_unit_test(a_loaded_layer_does_every_operation),
        cmocka_unit_test(a_span_may_ask_for_logits_and_exclude_experts),
        cmocka_unit_test(bad_options_are_refused),
        cmocka_unit_test(bad_tensors_are_refused),
        cmocka_unit_test(matrices_that_do_not_fit_make_no_layer),
        cmocka_unit_test(nothing_runs_if_one_span_is_wrong),
    };
    return cmocka_run_group_tests(tests, write_mixtral, remove_mixtral);
}
