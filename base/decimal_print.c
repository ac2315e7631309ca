/* decimal_print.c - prints a list BATCH numbers at a time. The digits and the layout of the text
 * are worked out with one number in each vector lane, and only the stores go one by one. */
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

#include "base/decimal.h"
#include "base/digits.h"
#include "base/half.h"
#include "base/per_cpu.h"

enum { BATCH = 64 };

/* d.dddddddd times ten to the exponent. The first of the nine digits is only 0 in zero. */
struct scientific {
    int32_t digits, exponent;
};

/* condition ? a : b, for a condition of 0 or 1. A compiler may turn the operator into a branch, and
 * then cannot vectorize the loop. */
static int32_t choose(int condition, int32_t a, int32_t b)
{
    return b ^ ((a ^ b) & -condition);
}

/* Appends that many zeros to the digits, if there are then at most nine. factor is 10^zeros. */
static struct scientific pad(struct scientific s, int32_t factor, int zeros)
{
    int fits = s.digits < 1000000000 / factor;

    return (struct scientific){s.digits * choose(fits, factor, 1), s.exponent - (zeros & -fits)};
}

/* The next smaller magnitude, or 0 for 0. */
static float float_below(float magnitude)
{
    uint32_t bits = f32_to_bits(magnitude);

    return f32_from_bits(bits - (bits != 0));
}

/* The exponent of the unit: the power of ten that fits between one and ten times into the gap below
 * a float. At a power of two, that gap is smaller than the gap above. */
static int unit_of(float magnitude)
{
    int below = (int)(f32_to_bits(float_below(magnitude)) >> 23);
    int gap_log2 = below + (below == 0) - 150;

    return gap_log2 * 1233 >> 12; /* 1233 / 4096 is log10(2) */
}

/* Finds few decimal digits that read back as this float. It counts in the float's unit, which is
 * 10^unit_log10, or 1 / per_unit. The nearest whole count then always reads back, and at most one
 * multiple of ten does too, which is preferred as shorter. A multiple on the very edge of the gap
 * is passed over, because a reader that goes through a double could round it the other way. */
static struct scientific shorten(float magnitude, int unit_log10, double per_unit)
{
    double units = magnitude * per_unit;
    double gap = (double)(magnitude - float_below(magnitude)) * per_unit;
    int32_t ones = (int32_t)(units + 0.5), tens = (int32_t)(units * 0.1 + 0.5) * 10;
    int32_t digits = choose(fabs(tens - units) < gap * 0.499999, tens, ones);

    struct scientific s = {digits, unit_log10 + 8};
    /* A subnormal may have as few as one digit. */
    s = pad(pad(pad(pad(s, 10000, 4), 10000, 4), 100, 2), 10, 1);
    return (struct scientific){s.digits, choose(digits != 0, s.exponent, 0)};
}

/* Turns a number below 10^4 into four digits, one in each byte with the most significant in the low
 * byte. The second multiplication and shift divides both of the word's halves at once. */
static uint32_t split_four_digits(uint32_t number)
{
    uint32_t hundreds = number * 5243 >> 19;
    uint32_t twos = hundreds | (number - hundreds * 100) << 16;
    uint32_t tens = (twos * 103 >> 10) & 0x000f000f;
    return tens | (twos - tens * 10) << 8;
}

/* The same for the eight digits of a number below 10^8. */
static uint64_t split_digits(uint32_t number)
{
    return split_four_digits(number / 10000) | (uint64_t)split_four_digits(number % 10000) << 32;
}

/* How many of four such digits come before their trailing zeros. */
static int significant_of_four(int32_t digits)
{
    return (digits > 0) + (digits > 0xff) + (digits > 0xffff) + (digits > 0xffffff);
}

static void store_word(char *text, uint64_t word)
{
    memcpy(text, &word, sizeof word);
}

/* A number's text is stored in four parts from left to right, after its sign. Three are eight bytes
 * wide, and each part overwrites the excess of the one before.
 *
 *     text          head       point   tail       ending
 *     12.75,        12750000   .       75000000   ,
 *     0.00123,      00001230   .       23000000   ,       (the tail begins after the 1)
 *     1.5e-07,      15000000   .       50000000   e-07,
 */
struct layouts {
    uint64_t heads[BATCH], tails[BATCH], endings[BATCH];
    uint32_t point_at[BATCH], tail_at[BATCH], ending_at[BATCH], lengths[BATCH];
};

/* The characters of an exponent and a comma, such as "e-07,". */
static uint64_t exponent_text(int exponent)
{
    uint32_t magnitude = (uint32_t)abs(exponent), tens = magnitude * 103 >> 10;
    uint32_t digits = ('0' + tens) | ('0' + magnitude - 10 * tens) << 8;
    uint32_t sign = (uint32_t)choose(exponent < 0, '-', '+');

    return ('e' | sign << 8 | digits << 16) | (uint64_t)',' << 32;
}

/* Lays out a magnitude as entry i, without trailing zeros. It gets an exponent if it is below 10^-4
 * or at least 10^8. */
static void lay_out(struct layouts *out, size_t i, struct scientific s)
{
    int fixed = (s.exponent >= -4) & (s.exponent <= 7);
    int shift = choose(fixed, s.exponent, 0); /* of the point, from after the first digit */
    int right = choose(shift > 0, shift, 0), left = right - shift;

    uint64_t first = (uint32_t)s.digits / 100000000;
    uint64_t rest = split_digits((uint32_t)s.digits % 100000000);
    int32_t early = (int32_t)rest, late = (int32_t)(rest >> 32);
    int significant = 4 * (late != 0) + significant_of_four(choose(late != 0, late, early));
    int tail_length = significant - right, tail_at = 2 + left + right;
    int least = choose(fixed, left == 0, -1); /* "1.0" keeps a zero, and "1e+20" loses its point */
    int ending_at = tail_at + choose(tail_length > 0, tail_length, least);

    out->heads[i] = (first | rest << 8) << 8 * (left + (left > 0)) | EACH_BYTE('0');
    out->tails[i] = rest >> 8 * right | EACH_BYTE('0');
    out->endings[i] = exponent_text(s.exponent) >> 32 * fixed;
    out->point_at[i] = (uint32_t)(1 + right);
    out->tail_at[i] = (uint32_t)tail_at;
    out->ending_at[i] = (uint32_t)ending_at;
    out->lengths[i] = (uint32_t)(ending_at + choose(fixed, 1, 5));
}

/* Prints up to BATCH values, each with a comma after it, and returns the end of the text. */
PER_CPU static char *print_batch(char *text, const float *values, size_t count)
{
    struct layouts layouts;
    int32_t digits[BATCH], exponents[BATCH];
    double per_unit[BATCH];

#pragma omp simd
    for (size_t i = 0; i < count; i++)
        exponents[i] = unit_of(fabsf(values[i]));
    for (size_t i = 0; i < count; i++) /* a look-up would keep the next loop from vectorizing */
        per_unit[i] = power_of_ten(-exponents[i]);
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        struct scientific s = shorten(fabsf(values[i]), exponents[i], per_unit[i]);
        digits[i] = s.digits;
        exponents[i] = s.exponent;
    }
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        lay_out(&layouts, i, (struct scientific){digits[i], exponents[i]});
    for (size_t i = 0; i < count; i++) {
        size_t sign = f32_to_bits(values[i]) >> 31;
        *text = '-';
        text += sign;
        store_word(text, layouts.heads[i]);
        text[layouts.point_at[i]] = '.';
        store_word(text + layouts.tail_at[i], layouts.tails[i]);
        store_word(text + layouts.ending_at[i], layouts.endings[i]);
        text += layouts.lengths[i];
    }
    return text;
}

char *decimal_print_list(char *text, const float *values, size_t count)
{
    for (size_t at = 0; at < count; at += BATCH)
        text = print_batch(text, values + at, min_size(count - at, BATCH));
    return text - (count > 0);
}

char *decimal_print(char text[static DECIMAL_ROOM], float value)
{
    return decimal_print_list(text, &value, 1);
}

char *decimal_print_count(char text[static DECIMAL_COUNT_ROOM], uint64_t count)
{
    uint64_t digits = split_digits((uint32_t)(count % 100000000));
    int zeros = __builtin_ctzll(digits | UINT64_C(1) << 56) / 8;

    if (count >= 100000000) {
        text = decimal_print_count(text, count / 100000000);
        zeros = 0;
    }
    store_word(text, digits >> 8 * zeros | EACH_BYTE('0'));
    return text + 8 - zeros;
}
