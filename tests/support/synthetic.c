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
    static const int subscale_bits[] = {[SUB_I8] = 5, [SUB_E4M3] = 6, [SUB_U4] = 3, [SUB_ODD] = 4};
    int code_bits = f->coding == CODING_E4M3 || f->coding == CODING_IQ4 ? 7 : (int)f->bits - 1;
    int range = code_bits + subscale_bits[f->subscale];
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
    const struct codebook *book = format_codebook(f);

    if (f->coding == CODING_E4M3)
        return minifloat(code, 4, 3);
    if (f->coding == CODING_E2M1)
        return minifloat(code, 2, 1);
    if (book->level_bits)
        return (double)book->unit * (book->levels[code] - (1 << (book->level_bits - 1)));
    return (double)code - f->offset;
}

static int32_t draw_subscale(const struct format *f)
{
    if (f->subscale == SUB_I8)
        return f->min ? (int)random_below(64) : (int)random_below(256) - 128;
    return (int)random_below(f->subscale == SUB_E4M3 ? 127 : 16);
}

static double subscale_value(const struct format *f, int32_t stored)
{
    if (f->subscale == SUB_E4M3)
        return minifloat((unsigned)stored, 4, 3);
    return f->subscale == SUB_ODD ? 2 * stored + 1 : f->subscale ? stored : 1;
}

/* The code of one magnitude in a grid's entry. */
static unsigned entry_code(const struct codebook *book, size_t index, size_t weight)
{
    const unsigned bits = 16 / book->entry_weights;
    const uint8_t *halves = book->grid->halves;

    return (halves[index] | halves[index + (1U << book->index_bits)] << 8) >> bits * weight &
           ((1U << bits) - 1);
}

double step_weight(const struct format *f, const struct step *step, size_t r, size_t i)
{
    const struct codebook *book = format_codebook(f);
    size_t segment = i * f->subscales / STEP;
    double min = f->min == MIN_IN_SCALES ? (double)step->min[r] * step->scale[r] : step->min[r];
    uint8_t code = (uint8_t)(step->words[i / 4][r] >> i % 4 * 8);

    if (book->grid) {
        size_t entry = i / book->entry_weights, weight = i % book->entry_weights;
        uint8_t low = (uint8_t)(step->words[entry / 4][r] >> entry % 4 * 8);
        uint8_t high = (uint8_t)(step->words[f->bits + entry / 4][r] >> entry % 4 * 8);
        uint32_t sign = step->words[f->bits - 1][r] >> (i % 4 * 8 + codebook_sign_bit(i / 4)) & 1;

        code = (uint8_t)(entry_code(book, 256 * high + low, weight) + 8 * sign);
    }
    return step->scale[r] * subscale_value(f, step->subscales[segment][r]) * code_value(f, code) +
           (f->min ? min * subscale_value(f, step->subscales[f->subscales + segment][r]) : 0);
}

/* The index of a grid's entry whose magnitudes have the largest sum. */
static unsigned largest_entry(const struct codebook *book)
{
    unsigned best = 0, most = 0;

    for (unsigned index = 0; index < 1U << book->index_bits; index++) {
        unsigned sum = 0;
        for (size_t weight = 0; weight < book->entry_weights; weight++)
            sum += entry_code(book, index, weight);
        best = sum > most ? index : best;
        most = sum > most ? sum : most;
    }
    return best;
}

/* Draws the indexes and signs of row r. If extreme, the entries are the largest, with one sign. */
static void draw_entries(const struct format *f, bool extreme, size_t r, struct step *step)
{
    const struct codebook *book = format_codebook(f);
    const unsigned largest = extreme ? largest_entry(book) : 0;

    for (size_t entry = 0; entry < STEP / book->entry_weights; entry++) {
        uint32_t index = extreme ? largest : random_below(1U << book->index_bits);
        step->words[entry / 4][r] |= index % 256 << entry % 4 * 8;
        step->words[f->bits + entry / 4][r] |= index / 256 << entry % 4 * 8;
    }
    step->words[f->bits - 1][r] = extreme ? -random_below(2) : (uint32_t)(random_unit() * 0x1p32);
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
    for (size_t k = 0; k < format_subscale_planes(f); k++)
        step->subscales[k][r] = draw_subscale(f);
    if (format_codebook(f)->grid) {
        draw_entries(f, extreme, r, step);
    } else {
        for (size_t i = 0; i < STEP; i++) {
            uint8_t code = extreme && f->coding != CODING_E4M3 ? end : draw_code(f);
            step->words[i / 4][r] |= (uint32_t)code << i % 4 * 8;
        }
    }
    for (size_t i = 0; i < min_size(STEP, m->cols - left); i++)
        values[left + i] = step_weight(f, step, r, i);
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
