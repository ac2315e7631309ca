/* decimal_parse.c - reads numbers with double arithmetic. A double has 29 more bits than an f32,
 * which is enough to round nearly every number correctly. The rare number that lands too close to a
 * rounding boundary is handed to strtof. */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/decimal.h"
#include "base/digits.h"
#include "base/half.h"
#include "base/json_cursor.h"
#include "base/per_cpu.h"

/* A number with more digits than this, before or after the point, takes the slow path. */
enum { WHOLE_DIGITS = 18, FRACTION_DIGITS = 24 };

/* An unsigned number, as scanned: "12.75e3" has the whole "12" and the fraction "75". */
struct number {
    const char *whole, *fraction;
    size_t whole_digits, fraction_digits;
    int64_t exponent;
    double estimate; /* of whole.fraction, if neither has too many digits */
};

static bool is_digit(char c)
{
    return (unsigned char)(c - '0') < 10;
}

/* Whether p is before end, and points to a decimal digit. */
static bool at_digit(const char *p, const char *end)
{
    return p < end && is_digit(*p);
}

static uint64_t load_word(const char *text)
{
    uint64_t word;

    memcpy(&word, text, sizeof word);
    return word;
}

/* Sets the top bit of a word's first byte that is above 9, and perhaps of later bytes. */
static uint64_t non_digits(uint64_t word)
{
    return (word | (word + EACH_BYTE(0x80 - 10))) & EACH_BYTE(0x80);
}

/* Turns eight decimal digits, one in each byte with the most significant in the low byte, into
 * their number. */
static int32_t join_digits(uint64_t digits)
{
    uint64_t twos = (digits * 10 + (digits >> 8)) & 0x00ff00ff00ff00ff;
    uint64_t fours = twos * 100 + (twos >> 16);
    return (int32_t)(fours & 0xffff) * 10000 + (int32_t)(fours >> 32 & 0xffff);
}

static float nan_if(int condition, float value)
{
    return f32_from_bits(f32_to_bits(value) | -(uint32_t)condition);
}

/* Rounds an estimate that has been through at most eight roundings, of 2^-53 each. Returns NaN if
 * those errors could change the result. */
static float round_if_safe(double estimate)
{
    float low = (float)(estimate * (1 - 0x1p-48)), high = (float)(estimate * (1 + 0x1p-48));

    return nan_if(low != high, low);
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
        uint64_t word = load_word(text + at) ^ EACH_BYTE('0'), others = non_digits(word);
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
        float value = round_if_safe(n->estimate * power_of_ten((int)n->exponent));
        if (!isnan(value))
            return value;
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

/* A list is read BATCH numbers at a time, in three passes. The first finds the commas, and the
 * second copies the text between them into arrays. The third converts one number in each vector
 * lane. It leaves a number of an unusual form, or near a rounding boundary, to decimal_parse. */
enum { BATCH = 64, BLOCK_BYTES = 64, WORDS = 3, WORDS_BYTES = 8 * WORDS };

struct batch_of_numbers {
    size_t count;
    const char *commas[BATCH + BLOCK_BYTES]; /* the comma after each number */

    uint64_t words[WORDS][BATCH]; /* the text from a number's first digit on */
    int lengths[BATCH];           /* of its digits and its point */
    double scales[BATCH];         /* its sign times ten to its exponent */

    float values[BATCH]; /* NaN for a number that is left to decimal_parse */
    bool has_gaps;       /* whether there is such a number */
};

/* A bit for each of BLOCK_BYTES characters, which is set for a comma. */
static uint64_t comma_bits(const char *text)
{
    uint64_t bits = 0;

#pragma omp simd reduction(| : bits)
    for (uint64_t at = 0; at < BLOCK_BYTES / 8; at++) {
        uint64_t word = load_word(text + 8 * at) ^ EACH_BYTE(',');
        uint64_t commas = ~(word | ((word & EACH_BYTE(0x7f)) + EACH_BYTE(0x7f))) & EACH_BYTE(0x80);
        bits |= commas * UINT64_C(0x0002040810204081) >> 56 << 8 * at;
    }
    return bits;
}

/* Finds up to BATCH commas, in as many whole blocks as lie within size bytes. */
static void find_commas(struct batch_of_numbers *batch, const char *text, size_t size)
{
    size_t count = 0;

    for (size_t at = 0; count < BATCH && at + BLOCK_BYTES <= size; at += BLOCK_BYTES) {
        uint64_t bits = comma_bits(text + at);
        const char **next = batch->commas + count;

        count += (size_t)__builtin_popcountll(bits);
        do { /* one round is nearly always enough, so this branch is predictable */
            UNROLL
            for (int i = 0; i < 8; i++, bits &= bits - 1)
                *next++ = text + at + __builtin_ctzll(bits | UINT64_C(1) << 63);
        } while (bits);
    }
    batch->count = min_size(count, BATCH);
}

/* Whether these four characters are an exponent as C and Python print it, such as "e-05", and
 * within MAX_POWER. If so, it sets *exponent. */
static bool is_usual_exponent(const char *text, int *exponent)
{
    if (text[0] != 'e' || (text[1] != '-' && text[1] != '+') || !is_digit(text[2]) ||
        !is_digit(text[3]))
        return false;

    int magnitude = 10 * (text[2] - '0') + text[3] - '0';
    *exponent = text[1] == '-' ? -magnitude : magnitude;
    return magnitude <= MAX_POWER;
}

/* Fills in each number's words, length and scale. The first number begins at text. It reads up to
 * WORDS_BYTES bytes from the last comma on. */
static void copy_numbers(struct batch_of_numbers *batch, const char *text)
{
    static const double signs[] = {1, -1};

    for (size_t i = 0, count = batch->count; i < count; i++) {
        const char *comma = batch->commas[i];
        int exponent;

        if (*text <= ' ')
            text = skip_space(text, comma);
        bool negative = *text == '-';
        double scale = signs[negative];
        text += negative;
        size_t length = (size_t)(comma - text);
        if (length > 4 && is_usual_exponent(comma - 4, &exponent)) {
            scale *= power_of_ten(exponent);
            length -= 4;
        }
        UNROLL
        for (size_t w = 0; w < WORDS; w++)
            batch->words[w][i] = load_word(text + 8 * w);
        batch->lengths[i] = (int)min_size(length, WORDS_BYTES + 1);
        batch->scales[i] = scale;
        text = comma + 1;
    }
}

/* Clears all but a word's first count bytes. count may be negative, or more than 8. */
static uint64_t first_bytes(uint64_t word, int count)
{
    int at_most_8 = count < 8 ? count : 8, half = 32 - 4 * (at_most_8 > 0 ? at_most_8 : 0);

    return word << half << half >> half >> half; /* one shift by 64 would be undefined */
}

/* Converts number i if it has at most 6 digits before its point and WORDS_BYTES characters in all,
 * and is not near a rounding boundary. Otherwise it returns NaN. The digits before the point move
 * up to take its place, so the first word of "12.3456789" counts as 01234567, in units of 10^-5. */
static float convert_number(const struct batch_of_numbers *batch, size_t i)
{
    int length = batch->lengths[i];
    uint64_t uncut = batch->words[0][i] ^ EACH_BYTE('0'), first = first_bytes(uncut, length);
    uint64_t second = first_bytes(batch->words[1][i] ^ EACH_BYTE('0'), length - 8);
    uint64_t third = first_bytes(batch->words[2][i] ^ EACH_BYTE('0'), length - 16);

    /* stop has a 1 in the byte after the whole part, and so has point if the number goes on. */
    uint64_t stops = non_digits(uncut) >> 7, stop = stops & -stops;
    uint64_t point = stop & non_digits(first) >> 7, whole = stop - 1;
    uint64_t digits = (first & whole) << 8 | (first & -(stop << 8));

    uint64_t wrong = non_digits(digits) | non_digits(second) | non_digits(third);
    wrong |= (first ^ EACH_BYTE('.' ^ '0')) & ((point << 8) - point); /* "1x5" */
    wrong |= point << 8 & stops;                                      /* "1." */
    wrong |= (stop & 1) | whole >> 48;                                /* ".5", "1234567" */
    wrong |= ((first & 0xff) - 1) >> 63 & whole >> 8;                 /* "01" */

    double units = join_digits(digits) + join_digits(second) * 1e-8 + join_digits(third) * 1e-16;
    float value = round_if_safe(units / join_digits(stop) * batch->scales[i]);
    int is_wrong = (uint32_t)(wrong | wrong >> 32) != 0;
    return nan_if(is_wrong | (length > WORDS_BYTES) | (fabsf(value) == INFINITY), value);
}

/* Converts as many as BATCH numbers that each have a comma after them, from size bytes of text.
 * WORDS_BYTES further bytes must be readable. */
PER_CPU static void convert_batch(struct batch_of_numbers *batch, const char *text, size_t size)
{
    int gaps = 0;

    find_commas(batch, text, size);
    copy_numbers(batch, text);
#pragma omp simd
    for (size_t i = 0; i < batch->count; i++)
        batch->values[i] = convert_number(batch, i);
#pragma omp simd reduction(+ : gaps)
    for (size_t i = 0; i < batch->count; i++)
        gaps += isnan(batch->values[i]) != 0;
    batch->has_gaps = gaps;
}

/* Reads the number at *at and the white space around it. Returns whether a comma follows, and moves
 * past that too. */
static bool parse_element(const char **at, const char *end, float *values, size_t *count,
                          enum decimal_result *result)
{
    *at = skip_space(*at, end);
    *result = decimal_parse(at, end, values + *count);
    if (*result != DECIMAL_OK)
        return false;
    ++*count;
    *at = skip_space(*at, end);
    if (*at == end || **at != ',')
        return false;
    ++*at;
    return true;
}

/* Batches stop at the list's bracket, so that a short list does not pay for the text after it. */
enum decimal_result decimal_parse_list(const char **cursor, const char *end, float *values,
                                       size_t *count)
{
    size_t left = (size_t)(end - *cursor), readable = left - min_size(left, WORDS_BYTES);
    const char *bracket = memchr(*cursor, ']', readable);
    const char *limit = bracket ? bracket : *cursor + readable;
    enum decimal_result result;
    struct batch_of_numbers batch;

    *count = 0;
    while (limit - *cursor >= BLOCK_BYTES) {
        convert_batch(&batch, *cursor, (size_t)(limit - *cursor));
        if (batch.count == 0)
            break;

        size_t first = *count;
        memcpy(values + first, batch.values, batch.count * sizeof *values);
        for (size_t i = 0; batch.has_gaps && i < batch.count; i++) {
            if (!isnan(batch.values[i]))
                continue;
            const char *at = i ? batch.commas[i - 1] + 1 : *cursor;
            *count = first + i;
            if (!parse_element(&at, end, values, count, &result)) {
                *cursor = at;
                return result;
            }
        }
        *count = first + batch.count;
        *cursor = batch.commas[batch.count - 1] + 1;
    }
    while (parse_element(cursor, end, values, count, &result))
        continue;
    return result;
}
