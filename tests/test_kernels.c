/* Holds every kernel that this CPU runs against float64 arithmetic. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/half.h"
#include "experts/run/matmul.h"
#include "experts/storage/narrow.h"
#include "tests/support/synthetic.h"
#include "tests/support/test.h"

enum { MOST_COLS = 4096, MOST_ROWS = 96, MOST_TOKENS = 131 };

static float inputs[MOST_TOKENS][MOST_COLS];
static double rounded[MOST_TOKENS][MOST_COLS];
static float sums[MOST_ROWS * MOST_TOKENS];

static void draw_inputs(size_t tokens, size_t cols, bool extreme)
{
    for (size_t t = 0; t < tokens; t++)
        for (size_t c = 0; c < round_up(cols, STEP); c++)
            inputs[t][c] = c >= cols ? 0 : extreme ? (t % 2 ? 1.0F : -1.0F) : random_bell();
}

static double decoded(enum operand operand, const void *block, size_t i)
{
    if (operand == OPERAND_F32)
        return ((const float *)block)[i];
    if (operand == OPERAND_BF16)
        return bf16_to_f32(((const uint16_t *)block)[i]);
    return (double)((const struct i8_block *)block)->scale *
           ((const struct i8_block *)block)->codes[i];
}

/* Also sets rounded, so that no kernel has an excuse for more than f32's own error. */
static void multiply(const struct isa *isa, const struct matrix *m, size_t first, size_t tokens)
{
    const struct kernel *kernel = isa_kernel(isa, m->format);
    size_t block_bytes = operand_bytes(kernel->operand);
    uint8_t *x = malloc(matrix_steps(m) * tokens * block_bytes);

    assert_non_null(x);
    for (size_t block = 0; block < matrix_steps(m) * tokens; block++) {
        size_t t = first + block % tokens, c = block / tokens * STEP;
        isa->ops->encode(kernel->operand, &inputs[t][c], 1, x + block * block_bytes);
        for (size_t i = 0; i < STEP; i++)
            rounded[t][c + i] = decoded(kernel->operand, x + block * block_bytes, i);
    }
    memset(sums, 0xff, sizeof sums);
    matmul(&(struct matmul){m, kernel, 0, matrix_panels(m), x, tokens, sums, NULL, NULL});
    free(x);
}

static void read_sums(size_t rows, size_t token, size_t tokens, float *y)
{
    for (size_t r = 0; r < rows; r++)
        y[r] = sums[(r / PANEL_ROWS * tokens + token) * PANEL_ROWS + r % PANEL_ROWS];
}

static void check_product(const struct isa *isa, const struct synthetic *w, size_t tokens)
{
    const struct matrix *m = &w->matrix;
    float actual[MOST_ROWS], alone[MOST_ROWS];
    double expected[MOST_ROWS];

    multiply(isa, m, 0, tokens);
    for (size_t t = 0; t < tokens; t++) {
        read_sums(m->rows, t, tokens, actual);
        synthetic_multiply(w, rounded[t], expected);
        double error = relative_error(actual, expected, m->rows);
        if (!(error < 5e-6))
            fail_msg("%s, %zu x %zu, token %zu of %zu: error %g", isa_kernel_name(isa, m->format),
                     m->rows, m->cols, t, tokens, error);
    }
    multiply(isa, m, tokens - 1, 1);
    read_sums(m->rows, 0, 1, alone);
    assert_memory_equal(actual, alone, m->rows * sizeof *actual);
}

static void check_shape(size_t rows, size_t cols, size_t tokens, bool extreme)
{
    draw_inputs(tokens, cols, extreme);
    for (enum format_id format = 0; format < FORMAT_COUNT; format++) {
        struct synthetic w = (extreme ? synthetic_create_extreme : synthetic_create)(
            format, rows, cols, STEP << random_below(4));
        for (size_t i = 0; isa_available(i); i++)
            check_product(isa_available(i), &w, tokens);
        synthetic_destroy(&w);
    }
}

static void every_tile_size_on_ragged_shapes(UNUSED void **state)
{
    for (size_t tokens = 1; tokens <= 13; tokens++)
        check_shape(20 + random_below(MOST_ROWS - 20), 1 + random_below(600), tokens, false);
    check_shape(32, 1, 3, false);
}

static void long_rows_are_cut_without_changing_a_bit(UNUSED void **state)
{
    check_shape(33, MOST_COLS - 7, MOST_TOKENS, false);
}

static void the_largest_products_do_not_saturate(UNUSED void **state)
{
    check_shape(MOST_ROWS, 512, 4, true);
    check_shape(MOST_ROWS, 512, 13, true);
}

/* A token that is a single 1 reads out a column. A tolerance would hide a wrong subnormal. */
static void every_finite_e4m3_code_is_exact(UNUSED void **state)
{
    struct synthetic w = synthetic_create_every_e4m3();
    float column[PANEL_ROWS];

    for (size_t t = 0; t < STEP; t++)
        for (size_t c = 0; c < STEP; c++)
            inputs[t][c] = c == t ? 1 : 0;
    for (size_t i = 0; isa_available(i); i++) {
        multiply(isa_available(i), &w.matrix, 0, STEP);
        for (size_t c = 0; c < STEP; c++) {
            read_sums(PANEL_ROWS, c, STEP, column);
            for (size_t r = 0; r < PANEL_ROWS; r++)
                if (column[r] != w.values[r * STEP + c])
                    fail_msg("%s reads %g as %g", isa_kernel_name(isa_available(i), FORMAT_FP8),
                             w.values[r * STEP + c], column[r]);
        }
    }
    synthetic_destroy(&w);
}

/* Draws an f32 matrix, and cuts its weights to bf16's precision if asked. */
static struct synthetic draw_router(bool as_bf16)
{
    struct synthetic w = synthetic_create(FORMAT_F32, 70, 300, STEP);
    uint32_t *words = (void *)w.matrix.panels;

    for (size_t i = 0; as_bf16 && i < matrix_bytes(&w.matrix) / sizeof *words; i++)
        words[i] &= 0xffff0000;
    return w;
}

static void a_router_is_narrowed_only_if_no_logit_changes(UNUSED void **state)
{
    static float wide_sums[COUNT_OF(sums)];

    draw_inputs(9, 300, false);
    for (size_t i = 0; isa_available(i); i++) {
        for (size_t tokens = 1; tokens <= 9; tokens += 4) {
            const bool exact = tokens != 5;
            struct synthetic w = draw_router(exact);

            multiply(isa_available(i), &w.matrix, 0, tokens);
            memcpy(wide_sums, sums, sizeof sums);
            narrow_if_exact(&w.matrix);
            assert_int_equal(w.matrix.format, exact ? FORMAT_BF16 : FORMAT_F32);
            multiply(isa_for_f32_tokens(isa_available(i), w.matrix.format), &w.matrix, 0, tokens);
            assert_memory_equal(sums, wide_sums, sizeof sums);
            synthetic_destroy(&w);
        }
    }
}

static void check_activation(const struct isa *isa, struct moed_activation a, bool gated)
{
    enum { BLOCKS = 40, VALUES = BLOCKS * STEP };
    float gate[VALUES], up[VALUES], hidden[VALUES];
    double limit = gated && a.limit > 0 ? a.limit : INFINITY;

    for (size_t i = 0; i < VALUES; i++) {
        gate[i] = random_bell() * (i % 8 ? 3.0F : 200.0F);
        hidden[i] = up[i] = random_bell() * (i % 7 ? 3.0F : 200.0F);
    }
    isa->ops->activate(&a, gated ? gate : NULL, hidden, BLOCKS);
    for (size_t i = 0; i < VALUES; i++) {
        double factor = gated ? fmax(fmin(up[i], limit), -limit) + a.up_offset : 1;
        double value = activation_value(a, fmin(gated ? gate[i] : up[i], limit));
        assert_true(fabs(hidden[i] - value * factor) <= 1e-6 * fmax(1, fabs(value)) * fabs(factor));
    }

    gate[5] = up[5] = NAN;
    isa->ops->activate(&a, gated ? gate : NULL, up, 1);
    assert_true(isnan(up[5]));
}

static void activations_match_their_definitions(UNUSED void **state)
{
    for (size_t i = 0; isa_available(i); i++) {
        for (enum moed_function function = 0; function <= MOED_IDENTITY; function++) {
            check_activation(isa_available(i), (struct moed_activation){function, .beta = 1}, true);
            check_activation(isa_available(i), (struct moed_activation){function, .beta = 1},
                             false);
            check_activation(isa_available(i),
                             (struct moed_activation){function, 1.702F, 7, .up_offset = 1}, true);
        }
    }
}

/* The largest sum of the magnitudes that share a 16-bit lane in half a step. */
static double largest_lane_sum(const float values[STEP])
{
    double lanes[4] = {0};

    for (size_t i = 0; i < STEP; i++)
        lanes[i / 16 * 2 + i % 4 / 2] += fabsf(values[i]);
    return fmax(fmax(lanes[0], lanes[1]), fmax(lanes[2], lanes[3]));
}

static void check_encoding(const struct block_ops *ops, enum operand operand, float deviation)
{
    float values[STEP], block[STEP], top = 0;

    for (size_t i = 0; i < STEP; i++) {
        values[i] = random_bell() * deviation;
        top = fmaxf(top, fabsf(values[i]));
    }
    ops->encode(operand, values, 1, block);
    for (size_t i = 0; i < STEP; i++) {
        const double allowed[OPERAND_COUNT] = {
            0,
            fabsf(values[i]) / 256,
            top / 253.9,
            top / 239.9,
            top / 253.9,
            top / 253.9,
            fmax(top / 253.9, largest_lane_sum(values) / (2 * (BOUNDED_SUM - 4.1)))};
        assert_true(fabs(decoded(operand, block, i) - values[i]) <= allowed[operand]);
    }

    size_t at = random_below(STEP);
    values[at] = random_below(2) ? NAN : -INFINITY;
    ops->encode(operand, values, 1, block);
    assert_false(isfinite(decoded(operand, block, at)));
}

static void inputs_round_to_nearest_and_keep_an_overflow(UNUSED void **state)
{
    for (size_t i = 0; isa_available(i); i++) {
        for (enum operand operand = 0; operand < OPERAND_COUNT; operand++) {
            check_encoding(isa_available(i)->ops, operand, 0);
            for (int exponent = -100; exponent <= 120; exponent++)
                check_encoding(isa_available(i)->ops, operand, ldexpf(1, exponent));
        }
    }
}

static void a_cap_chooses_its_own_set(UNUSED void **state)
{
    const struct isa *isa, *best = NULL;
    struct error err;

    for (size_t i = 0; isa_available(i); i++) {
        best = isa_available(i);
        print_message("This CPU runs %s.\n", isa_name(best));
        assert_int_equal(isa_choose(isa_name(best), &isa, &err), OK);
        assert_ptr_equal(isa, best);
    }
    assert_int_equal(isa_choose("auto", &isa, &err), OK);
    assert_ptr_equal(isa, best);
    assert_int_equal(isa_choose("mmx", &isa, &err), ERR_USAGE);
    assert_non_null(strstr(err.message, "portable"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_tile_size_on_ragged_shapes),
        cmocka_unit_test(long_rows_are_cut_without_changing_a_bit),
        cmocka_unit_test(the_largest_products_do_not_saturate),
        cmocka_unit_test(every_finite_e4m3_code_is_exact),
        cmocka_unit_test(a_router_is_narrowed_only_if_no_logit_changes),
        cmocka_unit_test(activations_match_their_definitions),
        cmocka_unit_test(inputs_round_to_nearest_and_keep_an_overflow),
        cmocka_unit_test(a_cap_chooses_its_own_set),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
