/* decimal.c - converts with double arithmetic. A double has 29 more bits than an f32, which is
 * enough to round nearly every number correctly. The rare number that lands too close to a rounding
 * boundary is handed to strtof.
 *
 * Signs and digit counts are as unpredictable as the values, so the code avoids branching on them,
 * and handles eight characters at a time in a 64-bit word.
 */
#include "base/decimal.h"

#include "base/half.h"

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a word's low byte must come first");

#define EACH_BYTE(byte) (UINT64_C(0x0101010101010101) * (byte))

enum { MAX_POWER = 46 };

/* Looks up 10^exponent, for an exponent from -MAX_POWER to MAX_POWER. */
static double power_of_ten(int64_t exponent)
{
    static const double powers[2 * MAX_POWER + 1] = {
        1e-46, 1e-45, 1e-44, 1e-43, 1e-42, 1e-41, 1e-40, 1e-39, 1e-38, 1e-37, 1e-36, 1e-35,
        1e-34, 1e-33, 1e-32, 1e-31, 1e-30, 1e-29, 1e-28, 1e-27, 1e-26, 1e-25, 1e-24, 1e-23,
        1e-22, 1e-21, 1e-20, 1e-19, 1e-18, 1e-17, 1e-16, 1e-15, 1e-14, 1e-13, 1e-12, 1e-11,
        1e-10, 1e-9,  1e-8,  1e-7,  1e-6,  1e-5,  1e-4,  1e-3,  1e-2,  1e-1,  1e0,   1e1,
        1e2,   1e3,   1e4,   1e5,   1e6,   1e7,   1e8,   1e9,   1e10,  1e11,  1e12,  1e13,
        1e14,  1e15,  1e16,  1e17,  1e18,  1e19,  1e20,  1e21,  1e22,  1e23,  1e24,  1e25,
        1e26,  1e27,  1e28,  1e29,  1e30,  1e31,  1e32,  1e33,  1e34,  1e35,  1e36,  1e37,
        1e38,  1e39,  1e40,  1e41,  1e42,  1e43,  1e44,  1e45,  1e46,
    };
    return powers[MAX_POWER + exponent];
}

/* A number with more digits than this, before or after the point, takes the slow path. */
enum { WHOLE_DIGITS = 18, FRACTION_DIGITS = 24 };

/* An unsigned number, as scanned: "12.75e3" has the whole "12" and the fraction "75". */
struct number {
    const char *whole, *fraction;
    size_t whole_digits, fraction_digits;
    int64_t exponent;
    double estimate; /* of whole.fraction, if neither has too many digits */
};

/* Whether p is before end, and points to a decimal digit. */
static bool at_digit(const char *p, const char *end)
{
    return p < end && (unsigned char)(*p - '0') < 10;
}

/* Turns eight decimal digits, one in each byte with the most significant in the low byte, into
 * their number. */
static uint32_t join_digits(uint64_t digits)
{
    uint64_t twos = (digits * (10 << 8 | 1) >> 8) & 0x00ff00ff00ff00ff;
    uint64_t fours = (twos * (100 << 16 | 1) >> 16) & 0x0000ffff0000ffff;
    return (uint32_t)(fours * (UINT64_C(10000) << 32 | 1) >> 32);
}

/* Scans the digits before the point into n. Returns where they end, or NULL if there are none or
 * they have a leading zero. */
static const char *scan_whole(const char *p, const char *end, struct number *n)
{
    uint64_t whole = 0;

    for (n->whole = p; at_digit(p, end); p++)
        whole = whole * 10 + (uint64_t)(*p - '0');
    n->whole_digits = (size_t)(p - n->whole);
    n->estimate = (double)(int64_t)whole;
    return n->whole_digits == 1 || (n->whole_digits > 1 && *n->whole != '0') ? p : NULL;
}

/* Scans the digits after the point, and adds their value to n's estimate. Returns where they end,
 * or NULL if there are none. */
static const char *scan_fraction(const char *p, const char *end, struct number *n)
{
    char padded[FRACTION_DIGITS];
    const char *text = p;
    if (end - p < FRACTION_DIGITS)
        text = memcpy(memset(padded, 0, sizeof padded), p, (size_t)(end - p));

    uint64_t unbroken = UINT64_MAX, tally = 0;
#pragma GCC unroll 3
    for (int at = 0; at < FRACTION_DIGITS; at += 8) {
        uint64_t word;
        memcpy(&word, text + at, sizeof word);
        word ^= EACH_BYTE('0');
        uint64_t others = (word | (word + EACH_BYTE(0x80 - 10))) & EACH_BYTE(0x80);
        uint64_t run = (((others & -others) >> 7) - 1) & unbroken; /* the leading digits' bytes */
        n->estimate += join_digits(word & run) * power_of_ten(-8 - at);
        tally += run & EACH_BYTE(1);
        unbroken = -(run >> 63);
    }
    n->fraction = p;
    p += tally * EACH_BYTE(1) >> 56;
    while (unbroken && at_digit(p, end))
        p++;
    n->fraction_digits = (size_t)(p - n->fraction);
    return n->fraction_digits ? p : NULL;
}

/* Scans the sign and digits after an "e" into n. Returns where they end, or NULL if there are no
 * digits. */
static const char *scan_exponent(const char *p, const char *end, struct number *n)
{
    bool negative = p < end && *p == '-';

    p += negative || (p < end && *p == '+');
    if (!at_digit(p, end))
        return NULL;
    for (; at_digit(p, end); p++)
        if (n->exponent < INT64_MAX / 100) /* more than any run of zeros could make up for */
            n->exponent = n->exponent * 10 + (*p - '0');
    n->exponent = negative ? -n->exponent : n->exponent;
    return p;
}

/* The slow path: rounds a number with strtof. The number is first rewritten without a decimal
 * point, so that the locale does not matter, and cut to 120 digits. No rounding boundary has more
 * than 113 significant digits, so one last digit can stand for whether any of the rest is not
 * zero. */
static __attribute__((cold)) float round_exactly(struct number n)
{
    enum { KEPT = 120 };
    char text[KEPT + sizeof "1e-9223372036854775808"];
    size_t length = 0;
    int64_t exponent = n.exponent - (int64_t)n.fraction_digits;
    bool inexact = false;

    for (size_t i = 0; i < n.whole_digits + n.fraction_digits; i++) {
        const char *digit = i < n.whole_digits ? &n.whole[i] : &n.fraction[i - n.whole_digits];
        if (length == KEPT) {
            inexact |= *digit != '0';
            exponent++;
        } else if (length > 0 || *digit != '0') {
            text[length++] = *digit;
        }
    }
    snprintf(text + length, sizeof text - length, "%de%lld", inexact, (long long)exponent - 1);
    return strtof(text, NULL);
}

/* The f32 nearest to a number: from its estimate if that is precise enough, and else by the slow
 * path. */
static float round_number(const struct number *n)
{
    if (n->whole_digits <= WHOLE_DIGITS && n->fraction_digits <= FRACTION_DIGITS &&
        llabs(n->exponent) <= MAX_POWER) {
        /* The estimate has been through at most eight roundings, of 2^-53 each. */
        double estimate = n->estimate * power_of_ten(n->exponent);
        float low = (float)(estimate * (1 - 0x1p-48)), high = (float)(estimate * (1 + 0x1p-48));
        if (low == high)
            return low;
    }
    return round_exactly(*n);
}

enum decimal_result decimal_parse(const char **cursor, const char *end, float *value)
{
    const char *p = *cursor;
    bool negative = p < end && *p == '-';
    struct number n = {0};

    p = scan_whole(p + negative, end, &n);
    if (p && p < end && *p == '.')
        p = scan_fraction(p + 1, end, &n);
    if (p && p < end && (*p == 'e' || *p == 'E'))
        p = scan_exponent(p + 1, end, &n);
    if (!p)
        return DECIMAL_SYNTAX;

    float magnitude = round_number(&n);
    if (isinf(magnitude))
        return DECIMAL_NOT_FINITE;
    *value = f32_from_bits(f32_to_bits(magnitude) | (uint32_t)negative << 31);
    *cursor = p;
    return DECIMAL_OK;
}

/* d.dddddddd times ten to the exponent. The first of the nine digits is only 0 in zero. */
struct scientific {
    uint32_t digits;
    int exponent;
};

/* Finds few decimal digits that read back as this float. It counts in a power of ten that fits
 * between one and ten times into the gap between neighbouring floats. The nearest whole count then
 * always reads back, and at most one multiple of ten does too, which is preferred as shorter. A
 * multiple on the very edge of the gap is passed over, because a reader that goes through a double
 * could round it the other way. */
static struct scientific shorten(float magnitude)
{
    uint32_t bits = f32_to_bits(magnitude);
    if (bits == 0)
        return (struct scientific){0, 0};

    int below = (int)((bits - 1) >> 23); /* at a power of two, the gap below is the smaller */
    int gap_log2 = (below ? below : 1) - 150;
    int unit_log10 = gap_log2 * 1233 >> 12; /* 1233 / 4096 is log10(2) */
    double per_unit = power_of_ten(-unit_log10), units = magnitude * per_unit;
    double gap = (double)(magnitude - f32_from_bits(bits - 1)) * per_unit;

    uint32_t ones = (uint32_t)(units + 0.5), tens = (uint32_t)(units * 0.1 + 0.5) * 10;
    uint32_t use_tens = -(uint32_t)(fabs(tens - units) < gap * 0.499999);
    uint32_t digits = (tens & use_tens) | (ones & ~use_tens);

    for (; digits < 1000000; unit_log10--) /* subnormals only */
        digits *= 10;
    int missing = (digits < 100000000) + (digits < 10000000);
    static const uint32_t padding[] = {1, 10, 100};
    return (struct scientific){digits * padding[missing], unit_log10 + 8 - missing};
}

/* Turns a number below 10^8 into eight digits, one in each byte: the inverse of join_digits. Each
 * multiplication and shift divides all the word's fields at once. */
static uint64_t split_digits(uint32_t number)
{
    uint64_t fours = number / 10000 | (uint64_t)(number % 10000) << 32;
    uint64_t hundreds = (fours * 5243 >> 19) & 0x0000007f0000007f;
    uint64_t twos = hundreds | (fours - hundreds * 100) << 16;
    uint64_t tens = (twos * 103 >> 10) & 0x000f000f000f000f;
    return tens | (twos - tens * 10) << 8;
}

/* Writes the eight digits that split_digits gave, as ASCII. */
static void store_digits(char *text, uint64_t digits)
{
    digits |= EACH_BYTE('0');
    memcpy(text, &digits, sizeof digits);
}

/* Writes d.dddddddd times 10^shift without an exponent or trailing zeros, and returns the end of
 * the text. shift is from -4 to 7. The stores are eight bytes wide, and later ones overwrite the
 * excess of earlier ones. */
static char *print_fixed(char *text, uint32_t digits, int shift)
{
    uint64_t rest = split_digits(digits % 100000000);
    int rest_length = (70 - __builtin_clzll(rest << 1 | 1)) / 8;
    int right = shift > 0 ? shift : 0, left = right - shift;
    char *first = text + left + (left > 0), *fraction = text + 2 + left + right;

    store_digits(text, 0);
    *first = (char)('0' + digits / 100000000);
    store_digits(first + 1, rest);
    store_digits(fraction, rest >> 8 * right);
    text[1 + right] = '.';

    int length = rest_length - right, least = left == 0;
    return fraction + (length > least ? length : least);
}

/* Writes value, whose digits are s, with its sign, and with an exponent if it is very large or
 * small. Returns the end of the text. */
static char *print_number(char *text, float value, struct scientific s)
{
    bool fixed = s.exponent >= -4 && s.exponent <= 7;

    *text = '-';
    char *p = print_fixed(text + (f32_to_bits(value) >> 31), s.digits, fixed ? s.exponent : 0);
    if (fixed)
        return p;

    p -= p[-1] == '0' ? 2 : 0; /* "1e+20" needs no ".0" */
    *p++ = 'e';
    *p++ = s.exponent < 0 ? '-' : '+';
    *p++ = (char)('0' + abs(s.exponent) / 10);
    *p++ = (char)('0' + abs(s.exponent) % 10);
    return p;
}

/* Shortening a few values ahead lets their long chains of arithmetic overlap. */
char *decimal_print_list(char *text, const float *values, size_t count)
{
    struct scientific ahead[32];

    for (size_t at = 0; at < count; at += COUNT_OF(ahead)) {
        size_t group = min_size(count - at, COUNT_OF(ahead));
        for (size_t i = 0; i < group; i++)
            ahead[i] = shorten(fabsf(values[at + i]));
        for (size_t i = 0; i < group; i++) {
            text = print_number(text, values[at + i], ahead[i]);
            *text++ = ',';
        }
    }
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
    store_digits(text, digits >> 8 * zeros);
    return text + 8 - zeros;
}
