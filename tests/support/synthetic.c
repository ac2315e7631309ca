#include "tests/support/synthetic.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/half.h"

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

/* A small float's value, from its sign, exponent and fraction. */
static double minifloat(unsigned bits, int exponent_bits, int fraction_bits)
{
    int exponent = (int)(bits >> fraction_bits) & ((1 << exponent_bits) - 1);
    int bias = (1 << (exponent_bits - 1)) - 1;
    double fraction = ldexp(bits & ((1U << fraction_bits) - 1), -fraction_bits);
    double size = exponent ? ldexp(1 + fraction, exponent - bias) : ldexp(fraction, 1 - bias);

    return bits >> (exponent_bits + fraction_bits) ? -size : size;
}

/* Every third row ranges over many more exponents than trained weights do. */
static void draw_floats(const struct matrix *m, size_t row, void *stored, double *values)
{
    enum coding coding = formats[m->format].coding;

    for (size_t c = 0; c < m->cols; c++) {
        float value = random_bell() / sqrtf((float)m->cols);
        if (row % 3 == 2 && c / STEP % 3 == 1)
            value = ldexpf(value, -(int)random_below(40));
        if (coding == CODING_F32) {
            values[c] = ((float *)stored)[c] = value;
        } else if (coding == CODING_F16) {
            values[c] = minifloat(((uint16_t *)stored)[c] = f32_to_f16(value), 5, 10);
        } else {
            values[c] = minifloat(((uint16_t *)stored)[c] = f32_to_bf16(value), 8, 7);
        }
    }
}

/* Has few enough bits to fit any type of scale but E8M0, which gets the power of two alone. */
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

static double step_value(const struct format *f, const struct quant_step *step, size_t i)
{
    double subscale = f->subscales ? step->subscale[i * f->subscales / STEP] : 1;
    double min = f->min == MIN_IN_SCALES ? step->min * step->scale : step->min;

    return step->scale * subscale * code_value(f, step->codes[i]) +
           min * (f->subscales == 1 ? step->submin : 1);
}

static void draw_steps(const struct matrix *m, bool extreme, struct quant_step *steps,
                       double *values)
{
    const struct format *f = &formats[m->format];
    struct quant_step step = {0};

    for (size_t s = 0; s < matrix_steps(m); s++) {
        if (s * STEP % m->group == 0) {
            step.scale = draw_scale(f, m->cols);
            step.min = f->min ? -(float)random_below(1U << f->bits) : 0;
            step.min *= f->min == MIN_PLAIN ? step.scale : 1;
        }
        step.subscale[0] = (int8_t)random_below(64);
        step.subscale[1] = (int8_t)((int)random_below(256) - 128);
        step.submin = (int8_t)random_below(64);
        uint8_t end = (uint8_t)(random_below(2) * ((1U << f->bits) - 1));
        for (size_t i = 0; i < STEP; i++) {
            step.codes[i] = extreme && f->coding != CODING_E4M3 ? end : draw_code(f);
            if (s * STEP + i < m->cols)
                values[s * STEP + i] = step_value(f, &step, i);
        }
        steps[s] = step;
    }
}

static struct synthetic create(struct matrix m, bool extreme)
{
    size_t rows = m.rows, cols = m.cols;
    size_t row_bytes = matrix_row_bytes(&m);
    uint8_t *stored = malloc(rows * row_bytes);
    double *values = malloc(rows * cols * sizeof *values);

    m.panels = aligned_alloc(CACHE_LINE, matrix_bytes(&m));
    if (!stored || !values || !m.panels)
        abort();
    memset(m.panels, 0, matrix_bytes(&m));
    for (size_t row = 0; row < rows; row++) {
        if (formats[m.format].scale)
            draw_steps(&m, extreme, (void *)(stored + row * row_bytes), values + row * cols);
        else
            draw_floats(&m, row, stored + row * row_bytes, values + row * cols);
    }
    for (size_t panel = 0; panel < matrix_panels(&m); panel++)
        if (!matrix_pack(&m, panel, stored + panel * PANEL_ROWS * row_bytes))
            abort();
    free(stored);
    return (struct synthetic){m, values};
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

void synthetic_destroy(struct synthetic *synthetic)
{
    if (synthetic->values)
        matrix_release(&synthetic->matrix);
    free(synthetic->matrix.panels);
    free(synthetic->values);
}

void synthetic_multiply(const struct synthetic *synthetic, const double *x, double *y)
{
    const struct matrix *m = &synthetic->matrix;

    for (size_t row = 0; row < m->rows; row++) {
        y[row] = 0;
        for (size_t c = 0; c < m->cols; c++)
            y[row] += synthetic->values[row * m->cols + c] * x[c];
    }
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
