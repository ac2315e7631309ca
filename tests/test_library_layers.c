/* Tests moed_layer_create, and moed_run on the layers that it makes. */
#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "experts/kernels/isa.h"
#include "tests/support/calls.h"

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
        s.matrices[p] = r->tensors[p].values ? pack_tensor(&r->tensors[p].tensor, isa, NULL) : NULL;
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

    for (unsigned request = MERGED; request < REQUEST_COUNT; request++) {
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

static const char *random_isa(void)
{
    unsigned count = 1;

    while (isa_available(count))
        count++;
    return isa_name(isa_available(random_below(count)));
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
        struct moed_matrices *slow =
            pack_tensor(&s.reference.tensors[MOED_UP].tensor, "portable", NULL);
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
    assert_wrong(
        (span->operation = MOED_PROJECT, span->projection = MOED_UP, span->x = span->y + 1),
        "may not overlap");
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
        cmocka_unit_test(every_kind_of_layer_matches_float64),
        cmocka_unit_test(a_layer_copies_its_biases_and_scales),
        cmocka_unit_test(one_call_takes_spans_of_every_kind),
        cmocka_unit_test(batch_sizes_and_threads_change_no_bit),
        cmocka_unit_test(y_may_overlap_x_in_any_way_within_one_batch),
        cmocka_unit_test(a_workspace_grows_to_whatever_it_meets),
        cmocka_unit_test(threads_share_a_layer_but_no_workspace),
        cmocka_unit_test(an_overflow_names_its_token_and_spares_the_others),
        cmocka_unit_test(matrices_that_do_not_fit_make_no_layer),
        cmocka_unit_test(nothing_runs_if_one_span_is_wrong),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
