#include "tests/support/gguf_tensor.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/memory.h"
#include "tests/support/synthetic.h"

static void draw_bytes(uint8_t *bytes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)random_below(256);
}

/* Writes an f16 of either sign whose magnitude is within a factor of 2 of size, or is subnormal if
 * size is too small for that. Returns its value. */
static double draw_half(double size, uint8_t *to)
{
    unsigned exponent = (unsigned)fmax(ilogb(size) + 15, 0);
    uint16_t bits = (uint16_t)(random_below(2) << 15 | exponent << 10 | random_below(1024));

    memcpy(to, &bits, sizeof bits);
    return minifloat(bits, 5, 10);
}

static void draw_f32(double size, uint8_t *block, double *values)
{
    float value = (float)size * random_bell();

    memcpy(block, &value, sizeof value);
    *values = value;
}

static void draw_f16(double size, uint8_t *block, double *values)
{
    *values = draw_half(size * (0.01 + random_unit()), block);
}

/* One weight in 500 is so small that the packing of bf16 into 12 bits has to spill it. */
static void draw_bf16(double size, uint8_t *block, double *values)
{
    float value = (float)size * random_bell() * (random_below(500) ? 1 : 0x1p-30F);
    uint32_t word;

    memcpy(&word, &value, sizeof word);
    uint16_t bits = (uint16_t)(word >> 16);
    memcpy(block, &bits, sizeof bits);
    *values = minifloat(bits, 8, 7);
}

/* An f16 scale, and 32 signed bytes. */
static void draw_q8_0(double size, uint8_t *block, double *values)
{
    double scale = draw_half(size / 64, block);

    draw_bytes(block + 2, 32);
    for (size_t i = 0; i < 32; i++)
        values[i] = scale * (int8_t)block[2 + i];
}

/* Code i of 2 * half: the first half are the bytes' low nibbles, and the rest their high ones. */
static int nibble(const uint8_t *bytes, size_t half, size_t i)
{
    return bytes[i % half] >> i / half * 4 & 15;
}

/* An f16 scale, and 32 nibbles. */
static void draw_q4_0(double size, uint8_t *block, double *values)
{
    double scale = draw_half(size / 4, block);

    draw_bytes(block + 2, 16);
    for (size_t i = 0; i < 32; i++)
        values[i] = scale * (nibble(block + 2, 16, i) - 8);
}

/* A power of two with a bias of 127, and 32 floats of 4 bits. */
static void draw_mxfp4(double size, uint8_t *block, double *values)
{
    block[0] = (uint8_t)(127 + ilogb(size) - (int)random_below(2));
    draw_bytes(block + 1, 16);
    for (size_t i = 0; i < 32; i++)
        values[i] = ldexp(minifloat((unsigned)nibble(block + 1, 16, i), 2, 1), block[0] - 127);
}

/* An f16 scale and min, 12 bytes that hold a 6-bit multiple of each for every 32 weights, and 256
 * nibbles. */
static void draw_q4_k(double size, uint8_t *block, double *values)
{
    double scale = draw_half(size / 256, block), min = draw_half(size / 64, block + 2);
    const uint8_t *packed = block + 4, *codes = block + 16;

    if (scale * min < 0) { /* The min must pull the weights toward zero, as it does in models. */
        block[3] ^= 0x80;
        min = -min;
    }
    draw_bytes(block + 4, 140);
    for (size_t i = 0; i < 256; i++) {
        size_t j = i / 32;
        int scales = j < 4 ? packed[j] & 63 : (packed[j + 4] & 15) | packed[j - 4] >> 6 << 4;
        int mins = j < 4 ? packed[j + 4] & 63 : packed[j + 4] >> 4 | packed[j] >> 6 << 4;
        values[i] = scale * scales * nibble(codes + i / 64 * 32, 32, i % 64) - min * mins;
    }
}

/* The low 4 bits of 256 codes, their high 2 bits, a signed multiple of the scale for every 16
 * weights, and an f16 scale. */
static void draw_q6_k(double size, uint8_t *block, double *values)
{
    double scale = draw_half(size / 1024, block + 208);

    draw_bytes(block, 208);
    for (size_t i = 0; i < 256; i++) {
        int low = nibble(block + i / 128 * 64, 64, i % 128);
        int high = block[128 + i / 128 * 32 + i % 32] >> i % 128 / 32 * 2 & 3;
        values[i] = scale * (int8_t)block[192 + i / 16] * ((low | high << 4) - 32);
    }
}

const struct block_type block_types[] = {
    {"F32", FORMAT_F32, 1, 4, draw_f32},
    {"F16", FORMAT_F16, 1, 2, draw_f16},
    {"BF16", FORMAT_BF16, 1, 2, draw_bf16},
    {"Q8_0", FORMAT_Q8_0, 32, 34, draw_q8_0},
    {"Q4_0", FORMAT_Q4_0, 32, 18, draw_q4_0},
    {"MXFP4", FORMAT_MXFP4, 32, 17, draw_mxfp4},
    {"Q4_K", FORMAT_Q4_K, 256, 144, draw_q4_k},
    {"Q6_K", FORMAT_Q6_K, 256, 210, draw_q6_k},
    {0},
};

struct random_tensor random_tensor_create(const char *type, size_t count, size_t rows, size_t cols,
                                          size_t gap)
{
    const struct block_type *t = block_types;

    while (strcmp(t->name, type) != 0)
        t++;
    const size_t blocks = rows * cols / t->values, stride = blocks * t->bytes + gap;
    uint8_t *data = memset(zeroed(count, stride), 0xff, count * stride);
    double *values = zeroed(count * rows * cols, sizeof *values);

    for (size_t n = 0; n < count; n++)
        for (size_t b = 0; b < blocks; b++)
            t->draw(1 / sqrt((double)cols), data + n * stride + b * t->bytes,
                    values + (n * blocks + b) * t->values);
    return (struct random_tensor){
        {"random", t->name, count, rows, cols, data, gap ? stride : 0}, t, values};
}

void random_tensor_destroy(struct random_tensor *tensor)
{
    free((void *)tensor->tensor.data);
    free(tensor->values);
}

void random_tensor_multiply(const struct random_tensor *tensor, size_t nth, const double *x,
                            double *y)
{
    const size_t rows = tensor->tensor.rows, cols = tensor->tensor.cols;

    multiply_doubles(tensor->values + nth * rows * cols, rows, cols, x, y);
}
