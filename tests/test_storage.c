/* Storage types, views, the quantizers and random weights. tests/storage/make.py has the sources
 * of the expected values. */
#include "experts/checkpoint/safetensors.h"
#include "experts/storage/floats.h"
#include "experts/storage/normal.h"
#include "experts/storage/quantize.h"
#include "experts/storage/strip.h"
#include "experts/storage/view.h"

#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"
#include "tests/support/test.h"

static const char path[] = "tests/storage/references.safetensors";
static char *file;
static size_t file_size;
static int fd;
static struct error err;

static int open_references(void **state)
{
    (void)state;
    fd = open(path, O_RDONLY);
    return file_read(path, 1 << 20, &file, &file_size, &err) != OK;
}

static enum status keep_if_named(void *context, const struct safetensor *tensor, struct error *e)
{
    struct safetensor *wanted = context;

    (void)e;
    if (!wanted->bytes && strcmp(tensor->name, wanted->name) == 0)
        *wanted = *tensor;
    return OK;
}

static struct safetensor find(const char *name, const char *suffix)
{
    char whole[64];
    struct safetensor tensor = {.name = whole};

    snprintf(whole, sizeof whole, "%s%s", name, suffix);
    assert_int_equal(safetensors_parse(file, file_size, keep_if_named, &tensor, &err), OK);
    assert_true(tensor.bytes);
    tensor.name = name;
    return tensor;
}

static float reference(struct safetensor tensor, size_t i)
{
    float value;
    memcpy(&value, file + tensor.offset + i * sizeof value, sizeof value);
    return value;
}

static struct view view_of(const char *name, enum storage type)
{
    struct safetensor tensor = find(name, "");
    return (struct view){path, name, fd, type, tensor.offset, tensor.bytes / tensor.shape[0], 0};
}

/* The formula of format.h. */
static double step_value(enum format_id format, const struct quant_step *step, size_t i)
{
    static const double e2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const struct format *f = &formats[format];
    int code = step->codes[i], exponent = code >> 3 & 15;
    double value = code - (int)f->offset;

    if (f->coding == CODING_E2M1)
        value = e2m1[code & 7] * (code & 8 ? -1 : 1);
    if (f->coding == CODING_E4M3)
        value = (exponent ? ldexp(8 + code % 8, exponent - 10) : ldexp(code % 8, -9)) *
                (code & 128 ? -1 : 1);
    if (f->subscales)
        value *= step->subscale[i >= STEP / 2];
    value *= step->scale;
    if (f->min == MIN_IN_SCALES)
        return value + (double)step->min * step->scale;
    return f->min ? value + (double)step->min * (f->subscales ? step->submin : 1) : value;
}

/* Holds every strip that ends with the last row to the reference, as floats and as steps. */
static void check_values(struct stored stored, const char *name, enum format_id format)
{
    struct safetensor expected = find(name, ".f32");
    struct quant_step steps[16];
    struct strip strip;

    stored.rows = expected.shape[0] - stored.first_row;
    stored.cols = expected.shape[1];
    stored.values.offset += stored.first_row * stored.values.row_stride;
    assert_int_equal(stored_shape(&stored).format, format);

    for (size_t first = 0; first < stored.rows; first++) {
        void *memory = malloc(strip_bytes(&stored, stored.rows - first));

        assert_int_equal(strip_read(&strip, &stored, first, stored.rows - first, memory, &err), OK);
        for (size_t r = first; r < stored.rows; r++) {
            assert_int_equal(strip_floats(&strip, r, &err), OK);
            if (format != FORMAT_F32)
                assert_int_equal(strip_steps(&strip, r, steps, &err), OK);
            for (size_t c = 0; c < stored.cols; c++) {
                float value = reference(expected, (stored.first_row + r) * stored.cols + c);

                assert_true(strip.floats[c] == value);
                if (format != FORMAT_F32)
                    assert_true((float)step_value(format, &steps[c / STEP], c % STEP) == value);
            }
        }
        free(memory);
    }
}

static void gguf_blocks_are_exact(void **state)
{
    (void)state;
    for (enum storage type = STORAGE_Q8_0; type <= STORAGE_MXFP4; type++) {
        const struct storage_type *t = &storage_types[type];

        assert_string_equal(formats[t->format].name, t->name);
        check_values((struct stored){.values = view_of(t->name, type)}, t->name, t->format);
    }
}

static void fp8_tiles_are_exact(void **state)
{
    struct stored fp8 = {.values = view_of("fp8", STORAGE_E4M3),
                         .scales = view_of("fp8.scales", STORAGE_F32),
                         .tile_rows = 3,
                         .tile_cols = 64};

    (void)state;
    check_values(fp8, "fp8", FORMAT_FP8);
    fp8.first_row = 2;
    check_values(fp8, "fp8", FORMAT_FP8);
    fp8.tile_cols = 50;
    check_values(fp8, "fp8_narrow", FORMAT_F32);
}

static void nibbles_are_exact(void **state)
{
    struct stored e2m1 = {.values = view_of("e2m1", STORAGE_E2M1),
                          .scales = view_of("e2m1.scales", STORAGE_E8M0),
                          .tile_rows = 1,
                          .tile_cols = 32};
    struct stored int4 = e2m1;

    (void)state;
    check_values(e2m1, "e2m1", FORMAT_MXFP4);
    int4.values = view_of("int4", STORAGE_INT4);
    int4.scales = view_of("int4.scales", STORAGE_BF16);
    check_values(int4, "int4", FORMAT_INT4);
    int4.scales = view_of("int4.f16_scales", STORAGE_F16);
    check_values(int4, "int4", FORMAT_Q4_0);
    int4.zeros = view_of("int4.zeros", STORAGE_INT4);
    check_values(int4, "int4_zeros", FORMAT_INT4_ZEROS);
    int4.first_row = 3;
    check_values(int4, "int4_zeros", FORMAT_INT4_ZEROS);
}

static void memory_stays_near_the_files(void **state)
{
    static const struct {
        enum storage values, scales;
        size_t tile_rows, tile_cols;
        bool zeros;
    } cases[] = {
        {STORAGE_E4M3, STORAGE_F32, 128, 128, false}, {STORAGE_E4M3, STORAGE_E8M0, 1, 32, false},
        {STORAGE_E4M3, STORAGE_BF16, 1, 2880, false}, {STORAGE_E2M1, STORAGE_E8M0, 1, 32, false},
        {STORAGE_INT4, STORAGE_BF16, 1, 32, false},   {STORAGE_INT4, STORAGE_F16, 1, 32, false},
        {STORAGE_INT4, STORAGE_F16, 1, 2880, false},  {STORAGE_INT4, STORAGE_F32, 1, 32, false},
        {STORAGE_INT4, STORAGE_BF16, 1, 32, true},    {STORAGE_INT4, STORAGE_F16, 1, 128, true},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct stored s = {.rows = 128, .cols = 2880, .values.type = cases[i].values};

        s.scales = (struct view){.name = "scales", .type = cases[i].scales};
        s.zeros.name = cases[i].zeros ? "zeros" : NULL;
        s.tile_rows = cases[i].tile_rows;
        s.tile_cols = cases[i].tile_cols;
        size_t tiles = s.rows / s.tile_rows * stored_tiles(&s);
        size_t in_file = storage_bytes(s.values.type, s.rows * s.cols) +
                         storage_bytes(s.scales.type, tiles) + (cases[i].zeros ? tiles / 2 : 0);
        struct matrix m = stored_shape(&s);
        assert_in_range(matrix_bytes(&m), 1, in_file * 6 / 5);
    }
    for (enum storage type = STORAGE_F32; type <= STORAGE_MXFP4; type++) {
        struct matrix m = stored_shape(&(struct stored){32, 768, {.type = type}, .seed = 0});
        assert_in_range(matrix_bytes(&m), 1, storage_bytes(type, 32 * 768) * 6 / 5);
    }
}

static void views_follow_any_strides(void **state)
{
    enum { SIZE = 1 << 20, OFFSET = 3, FIRST = 1 };
    static const struct {
        size_t rows, cols, row_stride, cell_stride; /* in values */
    } cases[] = {
        {70, 50, 50, 0},  {70, 50, 100, 0},    {5, 5000, 10000, 0}, {70, 50, 1, 71},
        {70, 50, 2, 142}, {5000, 35, 1, 5001}, {2500, 3, 2, 5002},  {3, 70, 140, 2},
    };
    static const enum storage types[] = {STORAGE_E4M3, STORAGE_BF16, STORAGE_F32};
    static uint8_t bytes[SIZE], out[SIZE];
    int memory_fd = memfd_create("view", 0);

    (void)state;
    for (size_t i = 0; i < SIZE; i++)
        bytes[i] = (uint8_t)mrand48();
    assert_int_equal(write(memory_fd, bytes, SIZE), SIZE);

    for (size_t n = 0; n < COUNT_OF(cases) * COUNT_OF(types); n++) {
        size_t i = n / COUNT_OF(types), rows = cases[i].rows, cols = cases[i].cols;
        struct view v = {"file", "tensor", memory_fd, types[n % COUNT_OF(types)], OFFSET, 0, 0};
        size_t size = storage_bytes(v.type, 1);

        v.row_stride = cases[i].row_stride * size;
        v.cell_stride = cases[i].cell_stride * size;
        assert_int_equal(view_read_rows(&v, FIRST, rows, cols, out, &err), OK);
        for (size_t r = 0; r < rows; r++)
            for (size_t c = 0; c < cols; c++)
                assert_memory_equal(out + (r * cols + c) * size,
                                    bytes + OFFSET + (FIRST + r) * v.row_stride +
                                        c * max_size(v.cell_stride, size),
                                    size);
    }
    close(memory_fd);
}

static void every_value_that_is_not_finite_is_seen(void **state)
{
    (void)state;
    for (uint32_t bits = 0; bits < 1 << 16; bits++) {
        size_t at = bits % 7;
        uint32_t words[7] = {0};
        uint16_t halves[7] = {0};
        uint8_t bytes[7] = {0};

        words[at] = bits << 16 | 0xffff;
        halves[at] = (uint16_t)bits;
        bytes[at] = (uint8_t)bits;
        assert_true(floats_finite(STORAGE_F32, words, 7) == !!isfinite(f32_from_bits(words[at])));
        assert_true(floats_finite(STORAGE_BF16, halves, 7) == ((bits >> 7 & 255) != 255));
        assert_true(floats_finite(STORAGE_F16, halves, 7) == ((bits >> 10 & 31) != 31));
        assert_true(floats_finite(STORAGE_E4M3, bytes, 7) == ((bits & 127) != 127));
    }
}

/* The squared error that quantizing leaves. Every scale must be an f16. */
static double quantizing_error(enum format_id format, const float *row, size_t cols)
{
    struct quant_step steps[16];
    double error = 0;

    assert_true(isfinite(quantize(format, row, cols / STEP, steps)));
    for (size_t c = 0; c < cols; c++) {
        const struct quant_step *step = &steps[c / STEP];

        assert_true(f16_to_f32(f32_to_f16(step->scale)) == step->scale);
        assert_in_range(step->codes[c % STEP], 0, 2 * formats[format].offset - 1);
        error += pow(step_value(format, step, c % STEP) - row[c], 2);
    }
    return error;
}

static void quantizers_are_no_worse_than_ggmls(void **state)
{
    enum { COLS = 512 };
    struct safetensor weights = find("weights", "");
    float row[COLS];

    (void)state;
    for (size_t r = 0; r < weights.shape[0]; r++) {
        memcpy(row, file + weights.offset + r * sizeof row, sizeof row);
        assert_true(quantizing_error(FORMAT_Q8_0, row, COLS) <=
                    reference(find("weights", ".q8_0_error"), r));
        assert_true(quantizing_error(FORMAT_Q4_0, row, COLS) <=
                    reference(find("weights", ".q4_0_error"), r));
    }
}

static void quantizers_are_right_or_refuse_at_any_size(void **state)
{
    (void)state;
    for (int wide = 0; wide <= 1; wide++) {
        enum format_id format = wide ? FORMAT_Q8_0 : FORMAT_Q4_0;
        float row[STEP] = {0}, levels = (float)formats[format].offset;
        struct quant_step step;

        assert_true(quantizing_error(format, row, STEP) == 0);
        for (int exponent = -149; exponent < 128; exponent++) {
            float most = ldexpf(1, exponent), scale = most / levels;

            for (size_t i = 0; i < STEP; i++)
                row[i] = most * (i ? (float)(2 * drand48() - 1) : 1);
            if (scale >= 0x1p16F && !isfinite(quantize(format, row, 1, &step)))
                continue;
            assert_true(sqrt(quantizing_error(format, row, STEP) / STEP) < 0.5 * scale + 0x1p-24);
        }
    }
}

static void random_weights_are_normal_from_zero_to_the_tails(void **state)
{
    enum { ROWS = 1024, COLS = 8191 };
    static const float limits[] = {0x1p-18F, 0x1p-14F, 0x1p-8F, 0.25F, 1, 2, 3, 4, 4.4F};
    static float row[COLS], above[COLS];
    const double count = (double)ROWS * COLS;
    double below[COUNT_OF(limits)] = {0}, sum = 0, across = 0, along = 0;

    (void)state;
    for (size_t r = 0; r < ROWS; r++) {
        normal_row(7, r, 2, COLS, row);
        for (size_t c = 0; c < COLS; c++) {
            for (size_t i = 0; i < COUNT_OF(limits); i++)
                below[i] += fabsf(row[c]) < 2 * limits[i];
            sum += row[c] / 2;
            across += row[c] * above[c] / 4;
            along += c ? row[c] * row[c - 1] / 4 : 0;
        }
        memcpy(above, row, sizeof row);
    }
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        double share = erf(limits[i] / M_SQRT2);
        assert_true(fabs(below[i] - share * count) < 4 * sqrt(share * (1 - share) * count));
    }
    assert_true(fmax(fabs(sum), fmax(fabs(across), fabs(along))) < 4 * sqrt(count));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gguf_blocks_are_exact),
        cmocka_unit_test(fp8_tiles_are_exact),
        cmocka_unit_test(nibbles_are_exact),
        cmocka_unit_test(memory_stays_near_the_files),
        cmocka_unit_test(views_follow_any_strides),
        cmocka_unit_test(every_value_that_is_not_finite_is_seen),
        cmocka_unit_test(quantizers_are_no_worse_than_ggmls),
        cmocka_unit_test(quantizers_are_right_or_refuse_at_any_size),
        cmocka_unit_test(random_weights_are_normal_from_zero_to_the_tails),
    };
    return cmocka_run_group_tests(tests, open_references, NULL);
}
