/* Runs whole layers: against float64 arithmetic, and against themselves in other batches. */
#include <math.h>
#include <string.h>

#include "experts/layer.h"
#include "tests/support/synthetic.h"
#include "tests/support/test.h"

/* 540 wide is enough columns for one or two threads to merge directly, and too few for five. */
enum { WIDTH = 540, HIDDEN = 45, EXPERTS = 3, TOP_K = 2, TOKENS = 512 };
enum { GATE, UP, DOWN };

static struct layer layer;
static struct expert experts[EXPERTS];
static struct synthetic router, shared_gate, matrices[EXPERTS + 1][3];
static float biases[3][WIDTH + PANEL_ROWS], x[TOKENS][WIDTH];

struct result {
    float y[TOKENS][WIDTH], weights[TOKENS][TOP_K];
    int32_t experts[TOKENS][TOP_K];
};
static struct result whole, pieces;

static void create_layer(const enum format_id format[3], bool extras)
{
    router = synthetic_create(FORMAT_F32, EXPERTS, WIDTH, 0);
    shared_gate = synthetic_create(FORMAT_F32, 1, WIDTH, 0);
    layer = (struct layer){.d_model = WIDTH, .router = {router.matrix, NULL}, .experts = experts};
    layer.rule = (struct routing_rule){.experts = EXPERTS, .top_k = TOP_K, .scale = 1};
    layer.weights_scale_input = extras;

    for (size_t e = 0; e <= EXPERTS; e++) {
        struct expert expert = {.activation = {.function = ACTIVATION_SWISH, .beta = 1}};
        struct projection *parts[] = {&expert.gate, &expert.up, &expert.down};
        size_t hidden = e < EXPERTS ? HIDDEN : 2 * HIDDEN;

        for (size_t p = GATE; p <= DOWN; p++) {
            matrices[e][p] = synthetic_create(format[p], p == DOWN ? WIDTH : hidden,
                                              p == DOWN ? hidden : WIDTH, 64);
            *parts[p] = (struct projection){matrices[e][p].matrix, extras ? biases[p] : NULL};
        }
        if (e < EXPERTS)
            experts[e] = expert;
        else if (extras)
            layer.shared = expert;
    }
    if (extras)
        layer.shared_gate.matrix = shared_gate.matrix;
}

static void destroy_layer(void)
{
    synthetic_destroy(&router);
    synthetic_destroy(&shared_gate);
    for (size_t e = 0; e <= EXPERTS; e++)
        for (size_t p = GATE; p <= DOWN; p++)
            synthetic_destroy(&matrices[e][p]);
}

static int draw_inputs(UNUSED void **state)
{
    for (size_t i = 0; i < WIDTH; i++) {
        for (size_t t = 0; t < TOKENS; t++)
            x[t][i] = random_bell();
        for (size_t p = GATE; p <= DOWN; p++)
            biases[p][i] = p == DOWN || i < HIDDEN ? random_bell() / 4 : 0;
    }
    return 0;
}

static struct span span_of(struct result *result, size_t first, size_t tokens)
{
    return (struct span){.tokens = tokens,
                         .top_k = TOP_K,
                         .x = x[first],
                         .y = result->y[first],
                         .experts = result->experts[first],
                         .weights = result->weights[first]};
}

static void run(const struct isa *isa, unsigned threads, struct span *spans, size_t count)
{
    struct workspace_options options = {&layer, 1, isa, threads, 0};
    struct workspace *workspace;
    struct error err;

    for (size_t i = 0; i < count; i++)
        options.max_tokens += spans[i].tokens;
    assert_int_equal(workspace_create(&options, &workspace, &err), OK);
    layer_run(&layer, workspace, spans, count);
    workspace_destroy(workspace);
}

static void add_expert(size_t e, const float *token, double before, double after, double *y)
{
    double input[WIDTH], gate[2 * HIDDEN], up[2 * HIDDEN], out[WIDTH];
    double biased = layer.experts->up.bias != NULL;

    for (size_t i = 0; i < WIDTH; i++)
        input[i] = token[i] * before;
    synthetic_multiply(&matrices[e][GATE], input, gate);
    synthetic_multiply(&matrices[e][UP], input, up);
    for (size_t i = 0; i < matrices[e][UP].matrix.rows; i++) {
        double g = gate[i] + biased * biases[GATE][i];
        up[i] = g / (1 + exp(-g)) * (up[i] + biased * biases[UP][i]);
    }
    synthetic_multiply(&matrices[e][DOWN], up, out);
    for (size_t i = 0; i < WIDTH; i++)
        y[i] += after * (out[i] + biased * biases[DOWN][i]);
}

static void expect_token(size_t t, double *y)
{
    double input[WIDTH], logits[EXPERTS], gate, sum = 0;
    size_t least = 0;

    for (size_t i = 0; i < WIDTH; i++)
        input[i] = x[t][i], y[i] = 0;
    synthetic_multiply(&router, input, logits);
    synthetic_multiply(&shared_gate, input, &gate);
    for (size_t e = 0; e < EXPERTS; e++) {
        sum += exp(logits[e]);
        least = logits[e] < logits[least] ? e : least;
    }
    for (size_t e = 0; e < EXPERTS; e++) {
        double weight = exp(logits[e]) / sum;
        bool before = layer.weights_scale_input;
        if (e != least)
            add_expert(e, x[t], before ? weight : 1, before ? 1 : weight, y);
    }
    if (layer.shared.up.matrix.rows)
        add_expert(EXPERTS, x[t], 1, 1 / (1 + exp(-gate)), y);
}

static void check_accuracy(const enum format_id format[3], bool extras, double tolerance)
{
    enum { CHECKED = 20 };
    static double expected[CHECKED][WIDTH];

    create_layer(format, extras);
    for (size_t t = 0; t < CHECKED; t++)
        expect_token(t, expected[t]);
    for (size_t i = 0; isa_available(i); i++) {
        struct span span = span_of(&whole, 0, CHECKED);
        run(isa_available(i), 2, &span, 1);
        double error =
            relative_error((float *)whole.y, (double *)expected, (size_t)CHECKED * WIDTH);
        if (!(error < tolerance) || span.overflow != CHECKED)
            fail_msg("%s: error %g", isa_kernel_name(isa_available(i), format[UP]), error);
    }
    destroy_layer();
}

static void every_format_matches_float64(UNUSED void **state)
{
    for (enum format_id f = 0; f < FORMAT_COUNT; f++) {
        double tolerance = f == FORMAT_F32 ? 2e-6 : formats[f].coding < CODING_UINT ? 5e-3 : 2e-2;
        check_accuracy((enum format_id[]){f, f, f}, false, tolerance);
        check_accuracy((enum format_id[]){f, f, f}, true, tolerance);
    }
    check_accuracy((enum format_id[]){FORMAT_BF16, FORMAT_Q4_K, FORMAT_F16}, true, 2e-2);
}

static void check_repeatable(const struct isa *isa)
{
    struct span all = span_of(&whole, 0, TOKENS);

    run(isa, 1, &all, 1);
    memset(&pieces, 0, sizeof pieces);
    for (size_t first = 0, round = 0; first < TOKENS; round++) {
        struct span spans[3];
        size_t count = 0;
        for (; count <= round % 3 && first < TOKENS; first += spans[count++].tokens) {
            size_t tokens = round < 4 ? 1 : 1 + random_below(60);
            spans[count] = span_of(&pieces, first, min_size(tokens, TOKENS - first));
        }
        run(isa, round % 2 ? 5 : 2, spans, count);
    }
    assert_memory_equal(&whole, &pieces, sizeof whole);
}

static void batch_mates_and_threads_change_no_bit(UNUSED void **state)
{
    const enum format_id mixes[][3] = {{FORMAT_BF16, FORMAT_BF16, FORMAT_F32},
                                       {FORMAT_Q4_0, FORMAT_FP8, FORMAT_Q8_0}};

    for (size_t m = 0; m < COUNT_OF(mixes); m++) {
        create_layer(mixes[m], m == 1);
        for (size_t i = 0; isa_available(i); i++)
            check_repeatable(isa_available(i));
        destroy_layer();
    }
}

static const struct isa *best_isa(void)
{
    const struct isa *isa;
    struct error err;

    assert_int_equal(isa_choose("auto", &isa, &err), OK);
    return isa;
}

static void given_routing_reproduces_forward_in_place(UNUSED void **state)
{
    struct span all = span_of(&whole, 0, TOKENS), again = span_of(&pieces, 0, TOKENS);

    create_layer((enum format_id[]){FORMAT_BF16, FORMAT_BF16, FORMAT_BF16}, true);
    run(best_isa(), 2, &all, 1);
    memset(&pieces, 0, sizeof pieces);
    again.y = NULL;
    run(best_isa(), 2, &again, 1);

    memcpy(pieces.y, x, sizeof x);
    again.x = again.y = (float *)pieces.y;
    again.routed = true;
    run(best_isa(), 2, &again, 1);
    assert_memory_equal(&whole, &pieces, sizeof whole);
    destroy_layer();
}

static void an_overflow_stays_in_its_own_token(UNUSED void **state)
{
    static float wild[3][WIDTH];

    for (enum format_id f = 0; f < FORMAT_COUNT; f++) {
        struct span alone = span_of(&whole, 0, 9);
        struct span both[] = {span_of(&pieces, 9, 3), span_of(&pieces, 0, 9)};

        for (size_t i = 0; i < WIDTH; i++) {
            wild[1][i] = x[0][i] * 1e25F;
            wild[2][i] = copysignf(3.4e38F, x[0][i]);
        }
        both[0].x = (float *)wild;
        create_layer((enum format_id[]){f, f, f}, false);
        run(best_isa(), 2, &alone, 1);
        run(best_isa(), 2, both, 2);
        assert_int_equal(both[0].overflow, 1);
        assert_int_equal(both[1].overflow, 9);
        assert_memory_equal(whole.y, pieces.y, 9 * sizeof whole.y[0]);
        destroy_layer();
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_format_matches_float64),
        cmocka_unit_test(batch_mates_and_threads_change_no_bit),
        cmocka_unit_test(given_routing_reproduces_forward_in_place),
        cmocka_unit_test(an_overflow_stays_in_its_own_token),
    };
    return cmocka_run_group_tests(tests, draw_inputs, NULL);
}
