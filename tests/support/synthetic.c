#include "tests/support/synthetic.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/half.h"
#include "experts/storage/pack.h"

double random_unit(void)
{
    static unsigned short state[3] = {1, 2, 3};
    return erand48(state);
}

unsigned random_below(unsigned limit)
{
    return (unsigned)(random_unit() * limit);
}

float random_bell(void)
{
    return (float)(sqrt(-2 * log(1 - random_unit())) * cos(2 * M_PI * random_unit()));
}

double minifloat(unsigned bits, int exponent_bits, int fraction_bits)
{
    int exponent = (int)(bits >> fraction_bits) & ((1 << exponent_bits) - 1);
    int bias = (1 << (exponent_bits - 1)) - 1;
    double fraction = ldexp(bits & ((1U << fraction_bits) - 1), -fraction_bits);
    double size = exponent ? ldexp(1 + fraction, exponent - bias) : ldexp(fraction, 1 - bias);

    return bits >> (exponent_bits + fraction_bits) ? -size : size;
}

/* Stores value as input i of row r in a step, and returns it as the format has rounded it. */
static double put_float(const struct format *f, struct step *step, size_t r, size_t i, float value)
{
    if (f->coding == CODING_F32)
        return step->floats[i][r] = value;

    uint32_t half = f->coding == CODING_F16 ? f32_to_f16(value) : f32_to_bf16(value);
    step->words[i / 2][r] |= half << i % 2 * 16;
    return f->coding == CODING_F16 ? minifloat(half, 5, 10) : minifloat(half, 8, 7);
}

/* Draws row r of the step that starts at column left. In every third row, some steps range over 40
 * exponents, far more than trained weights do, so that 12-bit bf16 has to spill. */
static void draw_floats(const struct matrix *m, size_t r, size_t left, struct step *step,
                        double *values)
{
    for (size_t c = left; c < min_size(left + STEP, m->cols); c++) {
        float value = random_bell() / sqrtf((float)m->cols);
        if (r % 3 == 2 && c / STEP % 3 == 1)
            value = ldexpf(value, -(int)random_below(40));
        values[c] = put_float(&formats[m->format], step, r, c - left, value);
    }
}

/* Draws a scale that makes weights of about 1 / sqrt(cols). It has 4 significant bits, so f16 and
 * bf16 hold it exactly. An E8M0 scale is a plain power of two. */
static float draw_scale(const struct format *f, size_t cols)
{
    int range = f->coding == CODING_E4M3 ? 7 : (int)f->bits - 1 + (f->subscales ? 5 : 0);
    float power = ldexpf(1, -range - ilogb(sqrt((double)cols)) - (int)random_below(2));

    if (f->scale == SCALE_E8M0)
        return power;
    return power * (float)(8 + random_below(8)) / (random_below(2) ? 8.0F : -8.0F);
}

static uint8_t draw_code(const struct format *f)
{
    uint8_t code = (uint8_t)random_below(1U << f->bits);
    return f->coding == CODING_E4M3 && (code & 0x7f) == 0x7f ? 0 : code; /* not NaN */
}

static double code_value(const struct format *f, uint8_t code)
{
    if (f->coding == CODING_E4M3)
        return minifloat(code, 4, 3);
    return f->coding == CODING_E2M1 ? minifloat(code, 2, 1) : (double)code - f->offset;
}

static double dequantize(const struct format *f, const struct step *step, size_t r, size_t i,
                         uint8_t code)
{
    double subscale = f->subscales ? step->subscales[i * f->subscales / STEP][r] : 1;
    double min = f->min == MIN_IN_SCALES ? step->min[r] * step->scale[r] : step->min[r];

    return step->scale[r] * subscale * code_value(f, code) +
           min * (f->subscales == 1 ? step->subscales[1][r] : 1);
}

/* Draws row r of the quantized step that starts at column left. Columns past the matrix's last get
 * random codes too, which a kernel must ignore. */
static void draw_codes(const struct matrix *m, bool extreme, size_t r, size_t left,
                       struct step *step, double *values)
{
    const struct format *f = &formats[m->format];
    uint8_t end = (uint8_t)(random_below(2) * ((1U << f->bits) - 1));

    if (left % m->group == 0) {
        step->scale[r] = draw_scale(f, m->cols);
        step->min[r] = f->min ? -(float)random_below(1U << f->bits) : 0;
        step->min[r] *= f->min == MIN_PLAIN ? step->scale[r] : 1;
    }
    step->subscales[0][r] = (int)random_below(64);
    step->subscales[1][r] =
        f->subscales == 2 ? (int)random_below(256) - 128 : (int)random_below(64);
    for (size_t i = 0; i < STEP; i++) {
        uint8_t code = extreme && f->coding != CODING_E4M3 ? end : draw_code(f);
        step->words[i / 4][r] |= (uint32_t)code << i % 4 * 8;
        if (left + i < m->cols)
            values[left + i] = dequantize(f, step, r, i, code);
    }
}

static void draw_panel(const struct matrix *m, bool extreme, size_t top, double *values,
                       struct spill_area *spills)
{
    struct step step = {0};

    for (size_t left = 0; left < m->cols; left += STEP) {
        memset(step.words, 0, sizeof step.words);
        for (size_t r = 0; r < min_size(PANEL_ROWS, m->rows - top); r++) {
            if (formats[m->format].scale)
                draw_codes(m, extreme, r, left, &step, values + (top + r) * m->cols);
            else
                draw_floats(m, r, left, &step, values + (top + r) * m->cols);
        }
        pack_step(m, top, left, &step, spills);
    }
}

static struct synthetic allocate(struct matrix m)
{
    double *values = malloc(m.rows * m.cols * sizeof *values);

    m.panels = aligned_alloc(CACHE_LINE, matrix_bytes(&m) + bf12_most_spilled(matrix_bytes(&m)));
    if (!values || !m.panels)
        abort();
    memset(m.panels, 0, matrix_bytes(&m));
    return (struct synthetic){m, values};
}

static struct synthetic create(struct matrix m, bool extreme)
{
    struct synthetic s = allocate(m);
    struct spill_area spills = {.start = s.matrix.panels + matrix_bytes(&m)};

    for (size_t top = 0; top < m.rows; top += PANEL_ROWS)
        draw_panel(&s.matrix, extreme, top, s.values, &spills);
    return s;
}

struct synthetic synthetic_create(enum format_id format, size_t rows, size_t cols, unsigned group)
{
    return create(matrix_shape(format, rows, cols, group), false);
}

struct synthetic synthetic_create_extreme(enum format_id format, size_t rows, size_t cols,
                                          unsigned group)
{
    return create(matrix_shape(format, rows, cols, group), true);
}

struct synthetic synthetic_create_every_e4m3(void)
{
    struct synthetic s = allocate(matrix_shape(FORMAT_FP8, PANEL_ROWS, STEP, STEP));
    struct step step = {0};

    for (size_t r = 0; r < PANEL_ROWS; r++) {
        step.scale[r] = 1;
        for (size_t i = 0; i < STEP; i++) {
            uint8_t code = (uint8_t)((r * STEP + i) % 127 | r % 8 / 4 << 7); /* 127 is NaN */
            step.words[i / 4][r] |= (uint32_t)code << i % 4 * 8;
            s.values[r * STEP + i] = minifloat(code, 4, 3);
        }
    }
    pack_step(&s.matrix, 0, 0, &step, NULL);
    return s;
}

void synthetic_destroy(struct synthetic *synthetic)
{
    free(synthetic->matrix.panels);
    free(synthetic->values);
}

void multiply_doubles(const double *matrix, size_t rows, size_t cols, const double *x, double *y)
{
    for (size_t row = 0; row < rows; row++) {
        double sum = 0;
        for (size_t c = 0; c < cols; c++)
            sum += matrix[row * cols + c] * x[c];
        y[row] = sum;
    }
}

void synthetic_multiply(const struct synthetic *synthetic, const double *x, double *y)
{
    multiply_doubles(synthetic->values, synthetic->matrix.rows, synthetic->matrix.cols, x, y);
}

double activation_value(struct moed_activation a, double x)
{
    const double values[] = {
        [MOED_SWISH] = x / (1 + exp(-a.beta * x)),
        [MOED_GELU] = x * erfc(-x / sqrt(2)) / 2,
        [MOED_GELU_TANH] = x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2,
        [MOED_RELU] = fmax(x, 0),
        [MOED_RELU_SQUARED] = pow(fmax(x, 0), 2),
        [MOED_SIGMOID] = 1 / (1 + exp(-x)),
        [MOED_IDENTITY] = x,
    };
    return values[a.function];
}

double relative_error(const float *actual, const double *expected, size_t count)
{
    double difference = 0, size = 0;

    for (size_t i = 0; i < count; i++) {
        difference += (actual[i] - expected[i]) * (actual[i] - expected[i]);
        size += expected[i] * expected[i];
    }
    return difference == 0 ? 0 : sqrt(difference / size);
}
