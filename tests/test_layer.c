/* Runs whole layers: against float64 arithmetic, and against themselves in other batches. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "experts/run/workspace.h"
#include "tests/support/memory.h"
#include "tests/support/synthetic_layer.h"
#include "tests/support/test.h"
#include "tests/support/tolerance.h"

/* 540 wide is enough columns for one or two threads to merge directly, and too few for five. */
enum { WIDTH = 540, HIDDEN = 45, EXPERTS = 3, TOP_K = 2, TOKENS = 512 };

static struct layer_recipe usual_recipe(enum format_id gate, enum format_id up, enum format_id down,
                                        bool extras)
{
    return (struct layer_recipe){
        .width = WIDTH,
        .hidden = HIDDEN,
        .shared_hidden = extras ? 2 * HIDDEN : 0,
        .experts = EXPERTS,
        .top_k = TOP_K,
        .formats = {gate, up, down},
        .group = 64,
        .activation = {.function = MOED_SWISH, .beta = 1},
        .gated = true,
        .biased = extras,
        .gates_shared = extras,
        .weights_scale_input = extras,
    };
}

/* The layer under test, and the tokens that it is given. */
static struct synthetic_layer subject;
static float *x;
static size_t width, token_count;

/* Each has room for the results of all the tokens. */
static struct moed_span whole, pieces;

static struct moed_span create_results(void)
{
    size_t pairs = token_count * subject.recipe.top_k;

    return (struct moed_span){.tokens = token_count,
                              .top_k = subject.recipe.top_k,
                              .x = x,
                              .y = guarded_alloc(token_count * width),
                              .experts = zeroed(pairs, sizeof(int32_t)),
                              .weights = zeroed(pairs, sizeof(float))};
}

static void destroy_results(const struct moed_span *results)
{
    guarded_free(results->y, token_count * width);
    free(results->experts);
    free(results->weights);
}

static void set_up(struct layer_recipe recipe, size_t tokens)
{
    subject = synthetic_layer_create(recipe);
    width = recipe.width;
    token_count = tokens;
    x = guarded_alloc(tokens * width);
    for (size_t i = 0; i < tokens * width; i++)
        x[i] = random_bell();
    whole = create_results();
    pieces = create_results();
}

static void tear_down(void)
{
    destroy_results(&pieces);
    destroy_results(&whole);
    guarded_free(x, token_count * width);
    synthetic_layer_destroy(&subject);
}

static struct moed_span slice(struct moed_span span, size_t first, size_t tokens)
{
    span.tokens = tokens;
    span.x += first * width;
    span.y += first * width;
    span.experts += first * span.top_k;
    span.weights += first * span.top_k;
    return span;
}

static size_t isa_count(void)
{
    size_t count = 0;

    while (isa_available(count))
        count++;
    return count;
}

static const struct isa *best_isa(void)
{
    return isa_available(isa_count() - 1);
}

static struct workspace *create_workspace(const struct isa *isa, unsigned threads)
{
    struct workspace_options options = {layer_demands(&subject.layer, 1, isa), threads, token_count,
                                        team_create(threads)};
    struct workspace *workspace;
    struct error err;

    assert_ok(workspace_create(&options, &workspace, &err));
    return workspace;
}

static void destroy_workspace(struct workspace *workspace)
{
    team_destroy(workspace->team);
    workspace_destroy(workspace);
}

static void run(const struct isa *isa, unsigned threads, struct moed_span *spans, size_t count)
{
    struct workspace *workspace = create_workspace(isa, threads);

    layer_run(&subject.layer, workspace, spans, count);
    destroy_workspace(workspace);
}

/* Each choice is the best that is left, but for f32's rounding, and has its score for a weight. */
static void check_routing(struct moed_span token)
{
    double scores[MAX_EXPERTS];

    synthetic_layer_score(&subject, token.x, scores);
    for (unsigned k = 0; k < token.top_k; k++) {
        assert_in_range(token.experts[k], 0, subject.recipe.experts - 1);
        double score = scores[token.experts[k]];
        assert_true(fabs(token.weights[k] - score) < 1e-4 * score);
        for (size_t e = 0; e < subject.recipe.experts; e++)
            assert_true(scores[e] < score * (1 + 1e-4));
        scores[token.experts[k]] = 0; /* so that a repeat fails */
    }
}

/* Compares whole's last tokens with float64. Their error may be margin times what is typical of the
 * layer's formats. */
static void check_accuracy(const struct isa *isa, size_t tokens, double margin)
{
    const enum format_id *f = subject.recipe.formats;
    const double typical = expert_error(f[subject.recipe.gated ? GATE : UP], f[UP], f[DOWN]);
    struct moed_span last = slice(whole, token_count - tokens, tokens);
    double *expected = zeroed(tokens * width, sizeof *expected);

    assert_int_equal(whole.overflow, token_count);
    for (size_t t = 0; t < tokens; t++) {
        struct moed_span token = slice(last, t, 1);
        check_routing(token);
        synthetic_layer_forward(&subject, token.x, token.experts, token.top_k,
                                expected + t * width);
    }
    double error = relative_error(last.y, expected, tokens * width);
    free(expected);
    if (!(error < margin * typical))
        fail_msg("%s, %zu x %zu: the error is %g, where %g is typical", isa_kernel_name(isa, f[UP]),
                 width, subject.recipe.hidden, error, typical);
}

static void check_recipe(struct layer_recipe recipe)
{
    set_up(recipe, 20);
    for (size_t i = 0; isa_available(i); i++) {
        run(isa_available(i), 2, &whole, 1);
        check_accuracy(isa_available(i), token_count, 2);
    }
    tear_down();
}

static void every_format_matches_float64(UNUSED void **state)
{
    for (enum format_id f = 0; f < FORMAT_COUNT; f++) {
        check_recipe(usual_recipe(f, f, f, false));
        check_recipe(usual_recipe(f, f, f, true));
    }
    check_recipe(usual_recipe(FORMAT_BF16, FORMAT_Q4_K, FORMAT_F16, true));
}

/* Makes an expert's matrix take input (c + turn) % cols in its column c, and its reference too.
 * Returns the new order. */
static int32_t *reorder(size_t expert, enum part part, size_t turn)
{
    struct expert *e = &subject.layer.experts[expert];
    struct projection *projection = part == GATE ? &e->gate : part == UP ? &e->up : &e->down;
    const size_t cols = projection->matrix.cols;
    int32_t *order = zeroed(cols, sizeof *order);
    double *row = subject.parts[expert][part].weights.values, *packed = zeroed(cols, sizeof *row);

    for (size_t c = 0; c < cols; c++)
        order[c] = (int32_t)((c + turn) % cols);
    for (size_t r = 0; r < projection->matrix.rows; r++, row += cols) {
        memcpy(packed, row, cols * sizeof *row);
        for (size_t c = 0; c < cols; c++)
            row[order[c]] = packed[c];
    }
    free(packed);
    projection->reordered = true;
    projection->order = order;
    return order;
}

/* Expert 0's gate and up have equal orders, and the others' differ. Rows are over 1,024 long. */
static void reordered_inputs_match_float64(UNUSED void **state)
{
    struct layer_recipe recipe = usual_recipe(FORMAT_INT4, FORMAT_INT4, FORMAT_INT4, false);
    int32_t *orders[EXPERTS * PARTS];

    recipe.width = 1100;
    set_up(recipe, 20);
    for (size_t i = 0; i < COUNT_OF(orders); i++)
        orders[i] = reorder(i / PARTS, i % PARTS, 7 + i / PARTS * i);
    run(best_isa(), 2, &whole, 1);
    check_accuracy(best_isa(), token_count, 2);
    for (size_t i = 0; i < COUNT_OF(orders); i++)
        free(orders[i]);
    tear_down();
}

enum mode { FORWARD, IN_PLACE, GIVEN_ROUTING, ROUTE_ONLY, MODES };

/* Some tokens of pieces, with whatever of whole's results the mode does not compute. */
static struct moed_span piece(size_t first, size_t tokens, enum mode mode)
{
    struct moed_span span = slice(pieces, first, tokens), known = slice(whole, first, tokens);

    if (mode == IN_PLACE || mode == GIVEN_ROUTING)
        span.x = memcpy(span.y, span.x, tokens * width * sizeof *span.y);
    if (mode == GIVEN_ROUTING) {
        memcpy(span.experts, known.experts, tokens * span.top_k * sizeof *span.experts);
        memcpy(span.weights, known.weights, tokens * span.top_k * sizeof *span.weights);
        span.routed = true;
    }
    if (mode == ROUTE_ONLY) {
        memcpy(span.y, known.y, tokens * width * sizeof *span.y);
        span.y = NULL;
    }
    return span;
}

/* Runs the tokens again in random batches, all in one workspace, and expects whole's very bits. */
static void check_repeatable(const struct isa *isa, unsigned threads)
{
    struct workspace *workspace = create_workspace(isa, threads);
    size_t pairs = token_count * whole.top_k;

    memset(pieces.y, 0xff, token_count * width * sizeof *pieces.y);
    memset(pieces.experts, 0xff, pairs * sizeof *pieces.experts);
    memset(pieces.weights, 0xff, pairs * sizeof *pieces.weights);
    for (size_t first = 0; first < token_count;) {
        struct moed_span spans[3];
        size_t count = 0, wanted = 1 + random_below(COUNT_OF(spans));
        for (; count < wanted && first < token_count; first += spans[count++].tokens) {
            size_t tokens = 1 + random_below(random_below(2) ? 2 : (unsigned)token_count / 4);
            spans[count] = piece(first, min_size(tokens, token_count - first), random_below(MODES));
        }
        layer_run(&subject.layer, workspace, spans, count);
    }
    destroy_workspace(workspace);
    assert_memory_equal(whole.experts, pieces.experts, pairs * sizeof *whole.experts);
    assert_memory_equal(whole.weights, pieces.weights, pairs * sizeof *whole.weights);
    assert_memory_equal(whole.y, pieces.y, token_count * width * sizeof *whole.y);
}

static void batch_mates_and_threads_change_no_bit(UNUSED void **state)
{
    const struct layer_recipe recipes[] = {
        usual_recipe(FORMAT_BF16, FORMAT_BF16, FORMAT_F32, false),
        usual_recipe(FORMAT_Q4_0, FORMAT_FP8, FORMAT_Q8_0, true)};

    for (size_t r = 0; r < COUNT_OF(recipes); r++) {
        set_up(recipes[r], TOKENS);
        for (size_t i = 0; isa_available(i); i++) {
            run(isa_available(i), 1, &whole, 1);
            check_repeatable(isa_available(i), 2);
            check_repeatable(isa_available(i), 5);
        }
        tear_down();
    }
}

/* A relative error over fewer values than this would be at the mercy of one cancellation. */
enum { FEWEST = 8 };

/* One dimension at a time is large: past a task's panels, or for experts past a panel's rows. */
static struct layer_recipe random_recipe(void)
{
    enum { LONG = TASK_PANELS * PANEL_ROWS };
    const enum moed_function functions[] = {MOED_SWISH, MOED_GELU, MOED_SIGMOID};
    /* Integer formats have errors that would hide a small fault, so some layers have only the two
     * formats that keep f32 inputs, and some only floats. */
    const unsigned limits[] = {FORMAT_F16 + 1, FORMAT_FP8 + 1, FORMAT_COUNT, FORMAT_COUNT};
    unsigned kind = random_below(8), formats_drawn = limits[random_below(COUNT_OF(limits))];
    struct layer_recipe r = {.activation.beta = 1};

    r.width = kind == 0 ? LONG + random_below(2 * LONG) : FEWEST + random_below(100);
    r.hidden = kind == 1 ? LONG + random_below(LONG) : FEWEST + random_below(kind < 4 ? 30 : 90);
    r.experts = 1 + random_below(kind < 2 ? 2 : 6);
    r.experts += kind == 2 || kind == 3 ? PANEL_ROWS + random_below(40) : 0;
    r.top_k = 1 + random_below((unsigned)min_size(r.experts, 8));
    r.shared_hidden = random_below(2) ? FEWEST + random_below(60) : 0;
    for (enum part part = GATE; part < PARTS; part++)
        r.formats[part] = random_below(formats_drawn);
    r.group = STEP << random_below(4);
    r.activation.function = functions[random_below(COUNT_OF(functions))];
    r.activation.up_offset = (float)random_below(2);
    r.gated = random_below(3);
    r.biased = random_below(2);
    r.gates_shared = random_below(2);
    r.weights_scale_input = random_below(4) == 0;
    return r;
}

static void random_shapes_match_float64_and_themselves(UNUSED void **state)
{
    const unsigned threads[] = {1, 2, 3, 7, 64};

    for (int round = 0; round < 120; round++) {
        const struct isa *isa = isa_available(random_below((unsigned)isa_count()));
        struct layer_recipe recipe = random_recipe();
        bool many = recipe.width * recipe.hidden < 5000 && random_below(5) == 0;

        set_up(recipe, FEWEST + random_below(many ? 400 : 30));
        run(isa, 1, &whole, 1);
        check_accuracy(isa, FEWEST, 3);
        check_repeatable(isa, threads[random_below(COUNT_OF(threads))]);
        tear_down();
    }
}

static void the_smallest_workspace_takes_a_token_to_every_expert(UNUSED void **state)
{
    struct layer_recipe recipe = usual_recipe(FORMAT_F32, FORMAT_F32, FORMAT_F32, true);

    recipe.experts = recipe.top_k = 12;
    set_up(recipe, 1);
    subject.layer.rule.top_k = 1;

    struct workspace *workspace = create_workspace(best_isa(), 2);
    assert_true(workspace_limit(workspace).pairs >= whole.top_k);
    layer_run(&subject.layer, workspace, &whole, 1);
    destroy_workspace(workspace);
    check_accuracy(best_isa(), 1, 2);
    tear_down();
}

/* The first token becomes zeros, the second overflows in an expert, and the third in a logit. */
static void make_three_wild_tokens(void)
{
    for (size_t i = 0; i < width; i++) {
        x[i] = 0;
        x[width + i] *= 1e25F;
        x[2 * width + i] = copysignf(3.4e38F, (float)subject.router.weights.values[i]);
    }
}

static void an_overflow_stays_in_its_own_token(UNUSED void **state)
{
    for (enum format_id f = 0; f < FORMAT_COUNT; f++) {
        set_up(usual_recipe(f, f, f, false), 12);
        make_three_wild_tokens();

        struct moed_span alone = slice(whole, 3, 9),
                         both[] = {slice(pieces, 0, 3), slice(pieces, 3, 9)};
        run(best_isa(), 2, &alone, 1);
        run(best_isa(), 2, both, 2);
        assert_int_equal(both[0].overflow, 1);
        assert_int_equal(both[1].overflow, 9);
        assert_memory_equal(alone.y, both[1].y, 9 * width * sizeof *alone.y);
        tear_down();
    }
}

static void an_overflowing_logit_is_reported_and_routed_as_a_tie(UNUSED void **state)
{
    set_up(usual_recipe(FORMAT_BF16, FORMAT_BF16, FORMAT_BF16, false), 4);
    make_three_wild_tokens();

    struct moed_span routing = whole, wild = slice(whole, 2, 1);
    routing.y = NULL;
    run(best_isa(), 2, &routing, 1);
    assert_int_equal(routing.overflow, 2);
    for (unsigned k = 0; k < TOP_K; k++) {
        assert_int_equal(wild.experts[k], k);
        assert_true(fabs(wild.weights[k] - 1.0 / EXPERTS) < 1e-6);
    }
    check_routing(slice(whole, 3, 1));
    tear_down();
}

static void subnormals_are_flushed_only_while_a_batch_runs(UNUSED void **state)
{
    enum { THREADS = 3 };
    struct layer_recipe recipe = usual_recipe(FORMAT_F32, FORMAT_F32, FORMAT_F32, false);
    unsigned flushing = 0;

    recipe.gated = false; /* the product of two tiny values is zero in any mode */
    set_up(recipe, 64);
    for (size_t i = 0; i < token_count * width; i++)
        x[i] *= FLT_MIN / 16;
    run(best_isa(), THREADS, &whole, 1);

#pragma omp parallel num_threads(THREADS) reduction(+ : flushing)
    {
        volatile float smallest = FLT_MIN;
        flushing += smallest / 2 == 0;
    }
    assert_int_equal(flushing, 0);
    for (size_t i = 0; i < token_count * width; i++)
        assert_true(whole.y[i] == 0);
    tear_down();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_format_matches_float64),
        cmocka_unit_test(reordered_inputs_match_float64),
        cmocka_unit_test(batch_mates_and_threads_change_no_bit),
        cmocka_unit_test(random_shapes_match_float64_and_themselves),
        cmocka_unit_test(the_smallest_workspace_takes_a_token_to_every_expert),
        cmocka_unit_test(an_overflow_stays_in_its_own_token),
        cmocka_unit_test(an_overflowing_logit_is_reported_and_routed_as_a_tie),
        cmocka_unit_test(subnormals_are_flushed_only_while_a_batch_runs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
