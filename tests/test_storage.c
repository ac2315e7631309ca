/* Storage types, views, the quantizers and random weights. tests/storage/make.py has the
 * sources of the expected values. */
#include "experts/storage/floats.h"
#include "experts/storage/normal.h"
#include "experts/storage/quantize.h"
#include "experts/storage/scan.h"
#include "wire/safetensors.h"

#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"
#include "experts/kernels/isa.h"
#include "experts/moed.h"
#include "tests/support/synthetic.h"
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
    if (!wanted->bytes && strcasecmp(tensor->name, wanted->name) == 0)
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
    return (struct view){path, name, fd, type, tensor.offset, tensor.bytes / tensor.shape[0],
                         0,    NULL};
}

static uint8_t code_of(const struct step *step, size_t r, size_t i)
{
    return (uint8_t)(step->words[i / 4][r] >> i % 4 * 8);
}

/* The values of the steps that a scan has visited. */
struct scanned {
    struct matrix shape;
    struct step last; /* the latest step, with the scales of its group */
    float *values;
};

static enum status note_step(void *context, size_t top, size_t left, const struct step *step,
                             UNUSED struct error *e)
{
    struct scanned *w = context;

    if (left % w->shape.group == 0)
        w->last = *step;
    memcpy(w->last.words, step->words, sizeof step->words);
    memcpy(w->last.subscales, step->subscales, sizeof step->subscales);
    for (size_t r = 0; r < PANEL_ROWS; r++) {
        for (size_t i = 0; i < STEP; i++) {
            bool floats = w->shape.format == FORMAT_F32;
            float value = floats ? step->floats[i][r]
                                 : (float)step_weight(&formats[w->shape.format], &w->last, r, i);

            if (top + r < w->shape.rows && left + i < w->shape.cols)
                w->values[(top + r) * w->shape.cols + left + i] = value;
            else
                assert_true(floats ? value == 0 : isfinite(value));
        }
    }
    return OK;
}

/* The caller frees the values. The room has the size asked for, and is full of NaNs. */
static float *scan_whole(const struct stored *stored, bool as_floats)
{
    struct scanned scanned = {
        .shape = as_floats ? matrix_shape(FORMAT_F32, stored->rows, stored->cols, 0)
                           : stored_shape(stored),
        .values = calloc(stored->rows * stored->cols, sizeof(float)),
    };
    struct stored_scan scan = {stored,    0,        scan_panels(stored),    as_floats,
                               note_step, &scanned, &(struct scan_notes){0}};
    void *room = memset(aligned_alloc(CACHE_LINE, scan_room(stored)), 0xff, scan_room(stored));

    for (; scan.first_panel < matrix_panels(&scanned.shape); scan.first_panel += scan.panels)
        assert_int_equal(scan_steps(&scan, room, &err), OK);
    free(room);
    return scanned.values;
}

/* Holds a matrix to the reference, as floats and in its own format. */
static void check_values(struct stored stored, const char *name, enum format_id format)
{
    struct safetensor expected = find(name, ".f32");

    stored.rows = expected.shape[0] - stored.first_row;
    stored.cols = expected.shape[1];
    stored.values.offset += stored.first_row * stored.values.row_stride;
    assert_int_equal(stored_shape(&stored).format, format);

    for (int as_floats = format == FORMAT_F32; as_floats < 2; as_floats++) {
        float *values = scan_whole(&stored, as_floats);

        for (size_t i = 0; i < stored.rows * stored.cols; i++)
            assert_true(values[i] == reference(expected, stored.first_row * stored.cols + i));
        free(values);
    }
}

/* Whether this is one of GGUF's quantized types that moed reads. */
static bool is_quantized(enum storage type)
{
    return storage_types[type].block_values > 1 || type == STORAGE_E4M3;
}

static void gguf_blocks_are_exact(void **state)
{
    (void)state;
    for (enum storage type = 0; type < GGUF_TYPES; type++) {
        const struct storage_type *t = &storage_types[type];

        if (is_quantized(type))
            check_values((struct stored){.values = view_of(t->name, type)}, t->name, t->format);
    }
}

static struct moed_tensor tensor_of(const char *type)
{
    struct safetensor values = find(type, ".f32");

    return (struct moed_tensor){
        type, type, 1, values.shape[0], values.shape[1], file + find(type, "").offset, 0};
}

/* Token c is a 1 in column c, so the products are the weights, but for f32's rounding. A min can
 * cancel most of a weight, so with one that rounding is relative to the largest weight. */
static void check_columns(const struct storage_type *type, const char *isa)
{
    const struct moed_tensor tensor = tensor_of(type->name);
    const struct safetensor expected = find(type->name, ".f32");
    const size_t rows = tensor.rows, cols = tensor.cols;
    float *x = calloc(cols * cols, sizeof *x), *y = calloc(cols * rows, sizeof *y), largest = 0;
    struct moed_workspace *workspace;
    struct moed_matrices *matrices;

    for (size_t c = 0; c < cols; c++)
        x[c * cols + c] = 1;
    assert_ok(
        moed_pack(&tensor, &(struct moed_packing){isa, .threads = 1}, &matrices, err.message));
    assert_ok(moed_workspace_create(NULL, 1, 0, &workspace, err.message));
    assert_ok(moed_multiply(workspace, &(struct moed_product){matrices, cols, .x = x, .y = y},
                            err.message));
    for (size_t i = 0; formats[type->format].min && i < rows * cols; i++)
        largest = fmaxf(largest, fabsf(reference(expected, i)));
    for (size_t i = 0; i < rows * cols; i++) {
        float weight = reference(expected, i), product = y[i % cols * rows + i / cols];

        if (!(fabsf(product - weight) <= 5e-7F * fmaxf(fabsf(weight), largest)))
            fail_msg("%s on %s reads weight %zu as %a, not %a", type->name, isa, i, product,
                     weight);
    }
    moed_workspace_destroy(workspace);
    moed_matrices_destroy(matrices);
    free(x);
    free(y);
}

static void every_kernel_reads_the_weights_that_gguf_does(void **state)
{
    (void)state;
    for (enum storage type = 0; type < GGUF_TYPES; type++)
        for (size_t i = 0; is_quantized(type) && isa_available(i); i++)
            check_columns(&storage_types[type], isa_name(isa_available(i)));
}

/* Each case damages the last block of a tensor. 0x7c is the high byte of an f16 that is not finite.
 */
static void scales_that_are_not_finite_are_refused(void **state)
{
    static const struct {
        const char *type;
        size_t at;
        uint8_t byte;
    } cases[] = {
        {"Q2_0", 1, 0x7c},    {"Q2_K", 81, 0x7c},  {"Q2_K", 83, 0xfe},   {"Q3_K", 109, 0x7c},
        {"IQ2_XXS", 1, 0x7c}, {"IQ2_XS", 1, 0xfc}, {"IQ2_S", 1, 0x7e},   {"IQ3_XXS", 1, 0x7c},
        {"IQ3_S", 1, 0x7c},   {"IQ4_NL", 1, 0x7c}, {"IQ4_XS", 1, 0x7c},  {"NVFP4", 0, 0x7f},
        {"NVFP4", 3, 0xff},   {"Q4_K", 3, 0x7c},   {"F8_E4M3", 0, 0x7f}, {"MXFP4", 0, 0xff},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct moed_tensor tensor = tensor_of(cases[i].type);
        size_t size = find(tensor.type, "").bytes;
        uint8_t *bytes = memcpy(malloc(size), tensor.data, size);
        struct moed_matrices *matrices;

        bytes[size - storage_bytes(storage_named(tensor.type), 1) + cases[i].at] = cases[i].byte;
        tensor.data = bytes;
        assert_int_equal(moed_pack(&tensor, NULL, &matrices, err.message), MOED_ERR_INVALID);
        assert_non_null(strstr(err.message, "NaN or infinite"));
        free(bytes);
    }
}

static void fp8_scale_blocks_are_exact(void **state)
{
    struct stored fp8 = {.values = view_of("fp8", STORAGE_E4M3),
                         .scales = view_of("fp8.scales", STORAGE_F32),
                         .block_rows = 3,
                         .block_cols = 64};

    (void)state;
    check_values(fp8, "fp8", FORMAT_FP8);
    fp8.first_row = 2;
    check_values(fp8, "fp8", FORMAT_FP8);
    fp8.block_cols = 50;
    check_values(fp8, "fp8_narrow", FORMAT_F32);
}

static void nibbles_are_exact(void **state)
{
    struct stored e2m1 = {.values = view_of("e2m1", STORAGE_E2M1),
                          .scales = view_of("e2m1.scales", STORAGE_E8M0),
                          .block_rows = 1,
                          .block_cols = 32};
    struct stored int4 = e2m1;

    (void)state;
    check_values(e2m1, "e2m1", FORMAT_MXFP4);
    int4.values = view_of("int4", STORAGE_INT4);
    int4.scales = view_of("int4.scales", STORAGE_BF16);
    check_values(int4, "int4", FORMAT_INT4);
    int4.scales = view_of("int4.f16_scales", STORAGE_F16);
    check_values(int4, "int4", FORMAT_Q4_0);
    int4.zeros = view_of("int4.zeros", STORAGE_INT4);
    check_values(int4, "int4_zeros", FORMAT_INT4_ZEROS_F16);
    int4.first_row = 3;
    check_values(int4, "int4_zeros", FORMAT_INT4_ZEROS_F16);
}

static void memory_stays_near_the_files(void **state)
{
    static const struct {
        enum storage values, scales;
        size_t block_rows, block_cols;
        bool zeros;
    } cases[] = {
        {STORAGE_E4M3, STORAGE_F32, 128, 128, false}, {STORAGE_E4M3, STORAGE_E8M0, 1, 32, false},
        {STORAGE_E4M3, STORAGE_BF16, 1, 2880, false}, {STORAGE_E2M1, STORAGE_E8M0, 1, 32, false},
        {STORAGE_INT4, STORAGE_BF16, 1, 32, false},   {STORAGE_INT4, STORAGE_F16, 1, 32, false},
        {STORAGE_INT4, STORAGE_F16, 1, 2880, false},  {STORAGE_INT4, STORAGE_F32, 1, 32, false},
        {STORAGE_INT4, STORAGE_BF16, 1, 32, true},    {STORAGE_INT4, STORAGE_F16, 1, 128, true},
        {STORAGE_INT4, STORAGE_F16, 1, 32, true},     {STORAGE_INT4, STORAGE_F16, 1, 2880, true},
        {STORAGE_UINT8, STORAGE_F16, 1, 32, false},   {STORAGE_INT8, STORAGE_BF16, 1, 2880, false},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct stored s = {.rows = 128, .cols = 2880, .values.type = cases[i].values};

        s.scales = (struct view){.name = "scales", .type = cases[i].scales};
        s.zeros.name = cases[i].zeros ? "zeros" : NULL;
        s.block_rows = cases[i].block_rows;
        s.block_cols = cases[i].block_cols;
        size_t blocks = s.rows / s.block_rows * stored_scale_blocks(&s);
        size_t in_file = storage_bytes(s.values.type, s.rows * s.cols) +
                         storage_bytes(s.scales.type, blocks) + (cases[i].zeros ? blocks / 2 : 0);
        struct matrix m = stored_shape(&s);
        assert_in_range(matrix_bytes(&m), 1, in_file * 112 / 100);
    }
    for (enum storage type = 0; type < GGUF_TYPES; type++) {
        if (!storage_types[type].decode)
            continue;
        struct matrix m = stored_shape(&(struct stored){32, 768, {.type = type}, .seed = 0});
        assert_in_range(matrix_bytes(&m), 1, storage_bytes(type, 32 * 768) * 112 / 100);
    }
}

/* Bytes that are finite floats however they are read. */
static int random_file(uint8_t *bytes, size_t size)
{
    int memory_fd = memfd_create("random", 0);

    for (size_t i = 0; i < size; i++)
        bytes[i] = (uint8_t)(mrand48() & 0xbf);
    assert_int_equal(write(memory_fd, bytes, size), size);
    return memory_fd;
}

static float value_at(const uint8_t *bytes, const struct view *v, size_t r, size_t c)
{
    size_t size = storage_bytes(v->type, 1);
    uint32_t bits = 0;

    memcpy(&bits, bytes + v->offset + r * v->row_stride + c * max_size(v->cell_stride, size), size);
    if (v->type == STORAGE_E4M3)
        return (float)minifloat(bits, 4, 3);
    return f32_from_bits(bits << (32 - 8 * size));
}

/* Scales lie the same way round as their values, in scale blocks that panels and chunks cut. */
static void views_follow_any_strides(void **state)
{
    enum { SIZE = 1 << 20, OFFSET = 3 };
    static const struct {
        size_t rows, cols, row_stride, cell_stride; /* in values */
        size_t block_rows, block_cols;
    } cases[] = {
        {70, 50, 50, 0, 1, 32},    {70, 50, 100, 0, 48, 7},     {3, 17000, 30000, 0, 2, 96},
        {70, 70, 1, 71, 1, 64},    {70, 50, 2, 142, 5, 50},     {8300, 5, 1, 8301, 100, 2},
        {40, 35, 1, 5001, 64, 32}, {2500, 3, 2, 5002, 2500, 3}, {3, 70, 140, 2, 1, 70},
    };
    static const enum storage types[] = {STORAGE_E4M3, STORAGE_BF16, STORAGE_F32};
    static uint8_t bytes[SIZE];
    int memory_fd = random_file(bytes, SIZE);

    (void)state;
    for (size_t n = 0; n < COUNT_OF(cases) * COUNT_OF(types); n++) {
        size_t i = n / COUNT_OF(types), size = storage_bytes(types[n % COUNT_OF(types)], 1);
        struct stored s = {cases[i].rows, cases[i].cols, .block_rows = cases[i].block_rows,
                           .block_cols = cases[i].block_cols, .first_row = 1};

        s.values = (struct view){"file",
                                 "tensor",
                                 memory_fd,
                                 types[n % COUNT_OF(types)],
                                 OFFSET,
                                 cases[i].row_stride * size,
                                 cases[i].cell_stride * size,
                                 NULL};
        if (s.values.type == STORAGE_E4M3)
            s.scales = (struct view){"file",
                                     "scales",
                                     memory_fd,
                                     STORAGE_BF16,
                                     1,
                                     2 * cases[i].row_stride,
                                     2 * cases[i].cell_stride,
                                     NULL};
        float *values = scan_whole(&s, true);
        for (size_t at = 0; at < s.rows * s.cols; at++) {
            size_t r = at / s.cols, c = at % s.cols;
            float scale = s.scales.name
                              ? value_at(bytes, &s.scales, (r + 1) / s.block_rows, c / s.block_cols)
                              : 1;
            assert_true(values[at] == value_at(bytes, &s.values, r, c) * scale);
        }
        free(values);
    }
    close(memory_fd);
}

static bool finite_in(enum format_id format, uint32_t bits, size_t at)
{
    plane planes[STEP] = {0};

    planes[at % 31][at % PANEL_ROWS] = bits << at * formats[format].bits % 32;
    return floats_finite(format, planes, STEP);
}

static void every_value_that_is_not_finite_is_seen(void **state)
{
    (void)state;
    for (uint32_t bits = 0; bits < 1 << 16; bits++) {
        size_t at = bits % 101;

        assert_true(finite_in(FORMAT_F32, bits << 16 | 0xffff, at) == ((bits >> 7 & 255) != 255));
        assert_true(finite_in(FORMAT_BF16, bits, at) == ((bits >> 7 & 255) != 255));
        assert_true(finite_in(FORMAT_F16, bits, at) == ((bits >> 10 & 31) != 31));
        assert_true(finite_in(FORMAT_FP8, bits & 255, at) == ((bits & 127) != 127));
    }
}

/* The squared error that quantizing leaves, or infinity if it refuses. Each STEP values make a row.
 * Every scale must be an f16. */
static double quantizing_error(enum format_id format, const float *values, size_t count)
{
    struct step floats = {0}, step;
    double error = 0;

    for (size_t i = 0; i < count; i++)
        floats.floats[i % STEP][i / STEP] = values[i];
    if (!isfinite(quantize(format, &floats, &step)))
        return INFINITY;
    for (size_t i = 0; i < count; i++) {
        size_t r = i / STEP;

        assert_true(f16_to_f32(f32_to_f16(step.scale[r])) == step.scale[r]);
        assert_in_range(code_of(&step, r, i % STEP), 0, 2 * formats[format].offset - 1);
        error += pow(step_weight(&formats[format], &step, r, i % STEP) - values[i], 2);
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

        assert_true(quantizing_error(format, row, STEP) == 0);
        for (int exponent = -149; exponent < 128; exponent++) {
            float most = ldexpf(1, exponent), scale = most / levels;

            for (size_t i = 0; i < STEP; i++)
                row[i] = most * (i ? (float)(2 * drand48() - 1) : 1);
            double error = quantizing_error(format, row, STEP);
            assert_true(isfinite(error) ? sqrt(error / STEP) < 0.5 * scale + 0x1p-24
                                        : scale >= 0x1p16F);
        }
    }
}

/* count values with deviation 2, in rows of cols: normal, and unrelated to their neighbours. */
static void assert_normal(const float *values, size_t count, size_t cols)
{
    static const float limits[] = {0x1p-12F, 0x1p-8F, 0.25F, 1, 2, 3, 3.5F};
    const size_t lags[] = {1, STEP, cols, cols * PANEL_ROWS};
    double below[COUNT_OF(limits)] = {0}, products[COUNT_OF(lags)] = {0}, sum = 0;

    for (size_t at = 0; at < count; at++) {
        for (size_t i = 0; i < COUNT_OF(limits); i++)
            below[i] += fabsf(values[at]) < 2 * limits[i];
        for (size_t i = 0; i < COUNT_OF(lags); i++)
            products[i] += values[at] * values[(at + lags[i]) % count] / 4;
        sum += values[at] / 2;
    }
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        double share = erfc(limits[i] / M_SQRT2), rarer = fmin(share, 1 - share);
        assert_true(fabs(1 - below[i] / (double)count - share) < fmin(0.2 * rarer, 0.003));
    }
    for (size_t i = 0; i < COUNT_OF(lags); i++)
        assert_true(fabs(products[i] / (double)count) < 0.015);
    assert_true(fabs(sum / (double)count) < 0.005);
}

static void random_weights_are_normal(void **state)
{
    enum { ROWS = 515, COLS = 4001, COUNT = ROWS * COLS };
    struct stored drawn = {ROWS, COLS, .values.type = STORAGE_F32, .deviation = 2, .seed = 3};
    float *values = scan_whole(&drawn, true);

    (void)state;
    assert_normal(values, COUNT, COLS);
    drawn.values.type = STORAGE_BF16;
    float *rounded = scan_whole(&drawn, true);
    for (size_t at = 0; at < COUNT; at++)
        assert_true(rounded[at] == bf16_to_f32(f32_to_bf16(values[at])));

    for (size_t r = 0; r < ROWS; r++)
        normal_row(7, r, COLS, values + r * COLS);
    for (size_t at = 0; at < COUNT; at++)
        values[at] *= 2;
    assert_normal(values, COUNT, COLS);
    free(values);
    free(rounded);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gguf_blocks_are_exact),
        cmocka_unit_test(every_kernel_reads_the_weights_that_gguf_does),
        cmocka_unit_test(scales_that_are_not_finite_are_refused),
        cmocka_unit_test(fp8_scale_blocks_are_exact),
        cmocka_unit_test(nibbles_are_exact),
        cmocka_unit_test(memory_stays_near_the_files),
        cmocka_unit_test(views_follow_any_strides),
        cmocka_unit_test(every_value_that_is_not_finite_is_seen),
        cmocka_unit_test(quantizers_are_no_worse_than_ggmls),
        cmocka_unit_test(quantizers_are_right_or_refuse_at_any_size),
        cmocka_unit_test(random_weights_are_normal),
    };
    return cmocka_run_group_tests(tests, open_references, NULL);
}
