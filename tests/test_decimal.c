/* Holds the scanner and the printer against the C library.
 *
 * `test_decimal PART PARTS` instead checks the printer on one part of all 2^32 bit patterns:
 * `test_decimal 0 1` covers them all.
 */
#include "base/decimal.h"
#include "base/half.h"

#include <float.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

static float random_float(void)
{
    float value;
    do
        value = f32_from_bits((uint32_t)mrand48());
    while (!isfinite(value));
    return value;
}

static const char *printed(char text[static DECIMAL_ROOM], float value)
{
    *decimal_print(text, value) = '\0';
    return text;
}

/* Parses from a block of exactly the text's size, so that a sanitizer sees any overrun. */
static enum decimal_result parse(const char *text, float *value, size_t *used)
{
    size_t length = strlen(text);
    char *copy = malloc(length + !length);
    assert_non_null(copy);
    const char *cursor = memcpy(copy, text, length);

    enum decimal_result result = decimal_parse(&cursor, copy + length, value);
    *used = (size_t)(cursor - copy);
    free(copy);
    return result;
}

static void expect_as_strtof(const char *text)
{
    char *end;
    float expected = strtof(text, &end), value = 0;
    size_t used;
    enum decimal_result result = parse(text, &value, &used);

    if (isinf(expected) ? result != DECIMAL_NOT_FINITE
                        : result != DECIMAL_OK || text + used != end ||
                              f32_to_bits(value) != f32_to_bits(expected))
        fail_msg("%s gave %a (result %d), not %a", text, value, result, expected);
}

static void test_refuses_what_json_does(void **state)
{
    static const char *const texts[] = {"",    "-",    "+1",       ".5",    "-.5", "1.",  "1.e3",
                                        "1e",  "1e+",  "1.5E-",    "01",    "-00", " 1",  "--1",
                                        "NaN", "-nan", "Infinity", "1e-+2", "1.:", "1./", "1.\xb5"};
    (void)state;
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        float value = 7;
        size_t used;
        if (parse(texts[i], &value, &used) != DECIMAL_SYNTAX || used != 0 || value != 7)
            fail_msg("took \"%s\"", texts[i]);
    }
}

static void test_reads_edge_cases(void **state)
{
    static const char *const texts[] = {
        "0",
        "-0",
        "-0.0e-0",
        "0e999999999999999999999999",
        "1e-999999999999999999999999",
        "1e999999999999999999999999",
        "1E+0000000000000000000000002",
        "3.4028235677973365e38",
        "-3.4028235677973367e38",
        "7.006492321624085e-46",
        "7.006492321624086e-46",
        "7.038531e-26",
        "16777217",
        "16777219",
        "9999999999999999999",
        "18446744073709551617",
        "0.5,12345678901234567890123456",
        "0.12345678]2345678901234567890",
        "1.5.5",
    };
    (void)state;
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        expect_as_strtof(texts[i]);

    static char text[100100];
    snprintf(text, sizeof text, "0.%0100000de100001", 25);
    expect_as_strtof(text);
    snprintf(text, sizeof text, "16777217.%0100000d", 1);
    expect_as_strtof(text);
    snprintf(text, sizeof text, "3%0100000de-100000", 0);
    expect_as_strtof(text);
}

static void test_reads_a_sample(void **state)
{
    char text[256];
    (void)state;
    srand48(1);
    for (int i = 0; i < 50000; i++) {
        float value = i % 2 ? random_float() : (float)(8 * drand48() - 4);
        double tie = ((double)value + nextafterf(value, 0)) / 2;
        const double cases[] = {value, tie, nextafter(tie, 0), nextafter(tie, 2 * tie)};
        for (size_t c = 0; c < COUNT_OF(cases); c++) {
            int digits = (int)(lrand48() % (i % 8 ? 28 : 150));
            snprintf(text, sizeof text, lrand48() % 2 ? "%.*e" : "%.*f", digits, cases[c]);
            expect_as_strtof(text);
        }
    }
}

/* Writes count numbers in the many forms that clients send, and returns the text's length. */
static size_t write_list(char *text, size_t count)
{
    static const char *const gaps[] = {",", ", ", ",\n    ", " ,"};
    const char *gap = gaps[lrand48() % 4];
    char *at = text;

    for (size_t i = 0; i < count; i++) {
        float value = (float)((2 * drand48() - 1) * pow(10, (double)(lrand48() % 14 - 5)));
        double tie = ((double)value + nextafterf(value, 0)) / 2;
        int digits = (int)(lrand48() % 26);

        at = stpcpy(at, i ? gap : "");
        if (lrand48() % 4 == 0)
            at += sprintf(at, "%.*e", digits, lrand48() % 8 ? random_float() / 2 : tie);
        else
            at += sprintf(at, "%.*f", digits, lrand48() % 8 ? value : tie);
    }
    return (size_t)(at - text);
}

/* The list must stop just where a loop over decimal_parse does, and hold what strtof reads. */
static void expect_as_a_loop(const char *text, size_t length, float *values)
{
    char *copy = malloc(length + !length); /* of exactly this size, for the sanitizer */
    const char *cursor = memcpy(copy, text, length), *at = text;
    size_t count, read = 0;
    enum decimal_result result = decimal_parse_list(&cursor, copy + length, values, &count),
                        expected;

    do {
        float value;
        const char *start = at += strspn(at, " \n");
        expected = decimal_parse(&at, text + length, &value);
        if (expected != DECIMAL_OK)
            break;
        assert_true(read < count);
        assert_int_equal(f32_to_bits(values[read++]), f32_to_bits(strtof(start, NULL)));
        at += strspn(at, " \n");
    } while (*at == ',' && *at++);
    assert_int_equal(result, expected);
    assert_int_equal(count, read);
    assert_int_equal(cursor - copy, at - text);
    free(copy);
}

static void test_reads_lists_and_finds_their_faults(void **state)
{
    enum { MOST = 150 };
    static const char faults[] = "0019,,..--+e ]/:\xb5";
    char text[MOST * 48];
    float values[MOST + 1];
    (void)state;
    srand48(5);
    for (int round = 0; round < 400; round++) {
        size_t length = write_list(text, 1 + (size_t)lrand48() % MOST);
        expect_as_a_loop(text, length, values);
        for (int i = 0; i < 100; i++) {
            char *place = text + (size_t)(drand48() * (double)length), was = *place;
            *place = faults[(size_t)lrand48() % strlen(faults)];
            expect_as_a_loop(text, length, values);
            *place = was;
        }
    }
}

static void test_prints_as_python_does(void **state)
{
    static const char *const texts[] = {
        "0.0",    "-0.0",           "0.1",        "-2.0",  "100.0",   "12.75",          "0.0001",
        "1e-05",  "0.33333334",     "16777216.0", "1e+08", "1.5e-07", "-3.4028235e+38", "1e-45",
        "1234.5", "-0.00012345678",
    };
    char text[DECIMAL_ROOM];
    (void)state;
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        assert_string_equal(printed(text, strtof(texts[i], NULL)), texts[i]);
}

static void test_prints_lists(void **state)
{
    enum { MOST = 140 };
    float values[MOST];
    char list[MOST * (DECIMAL_MAX_LENGTH + 1) + DECIMAL_ROOM], expected[sizeof list] = "";
    char text[DECIMAL_ROOM], *end = expected;
    (void)state;
    srand48(4);
    for (size_t count = 0; count < MOST; count++) {
        *decimal_print_list(list, values, count) = '\0';
        assert_string_equal(list, expected);
        values[count] = random_float();
        end = stpcpy(stpcpy(end, count ? "," : ""), printed(text, values[count]));
    }
}

static void test_prints_counts(void **state)
{
    char text[DECIMAL_COUNT_ROOM], expected[DECIMAL_COUNT_ROOM];
    (void)state;
    for (uint64_t power = 1, i = 0; i < 20; power *= 10, i++) {
        const uint64_t counts[] = {power - 1, power, power + 7, UINT64_MAX / power};
        for (size_t j = 0; j < COUNT_OF(counts); j++) {
            *decimal_print_count(text, counts[j]) = '\0';
            snprintf(expected, sizeof expected, "%llu", (unsigned long long)counts[j]);
            assert_string_equal(text, expected);
        }
    }
}

static void test_keeps_short_numbers_short(void **state)
{
    char typed[32], text[DECIMAL_ROOM];
    (void)state;
    srand48(2);
    for (int i = 0; i < 50000; i++) {
        snprintf(typed, sizeof typed, "%lde%ld", lrand48() % 1000000, lrand48() % 38 - 37);
        if (strtod(printed(text, strtof(typed, NULL)), NULL) != strtod(typed, NULL))
            fail_msg("%s came back as %s", typed, text);
    }
}

/* strtof is only asked when the double is a tie between two floats, or subnormal as a float:
 * otherwise the cast cannot round differently. */
static bool reads_back(float value)
{
    char text[DECIMAL_ROOM], *end = decimal_print(text, value), *stop;
    *end = '\0';
    double wide = strtod(text, &stop);
    uint64_t bits;
    memcpy(&bits, &wide, sizeof bits);
    bool delicate = (bits & 0x1fffffff) == 0x10000000 || fabs(wide) <= FLT_MIN;

    const char *cursor = text;
    float parsed;
    return end - text <= DECIMAL_MAX_LENGTH && stop == end &&
           f32_to_bits((float)wide) == f32_to_bits(value) &&
           (!delicate || strtof(text, NULL) == value) &&
           decimal_parse(&cursor, end, &parsed) == DECIMAL_OK && cursor == end &&
           f32_to_bits(parsed) == f32_to_bits(value);
}

static void test_prints_a_sample(void **state)
{
    (void)state;
    assert_true(reads_back(f32_from_bits(0x15ae43fd))); /* its shortest form fails as a double */
    for (uint32_t exponent = 1; exponent < 255; exponent++)
        for (uint32_t step = 0; step < 3; step++)
            assert_true(reads_back(f32_from_bits((exponent << 23) - 1 + step)));
    srand48(3);
    for (int i = 0; i < 1000000; i++) {
        float value = random_float();
        if (!reads_back(value))
            fail_msg("%a does not read back", value);
    }
}

/* A negative value must print as a minus sign and its magnitude, which halves the work. */
static bool mirrors(float magnitude)
{
    char plus[DECIMAL_ROOM], minus[DECIMAL_ROOM];
    size_t length = (size_t)(decimal_print(plus, magnitude) - plus);
    return decimal_print(minus, -magnitude) == minus + 1 + length && length < DECIMAL_MAX_LENGTH &&
           minus[0] == '-' && memcmp(plus, minus + 1, length) == 0;
}

static int check_every_float(uint64_t part, uint64_t parts)
{
    uint64_t finite = f32_to_bits(INFINITY), wrong = 0;
    uint64_t first = finite * part / parts, last = finite * (part + 1) / parts;

#pragma omp parallel for schedule(dynamic, 1 << 16) reduction(+ : wrong)
    for (uint64_t bits = first; bits < last; bits++) {
        float magnitude = f32_from_bits((uint32_t)bits);
        wrong += !reads_back(magnitude) || !mirrors(magnitude);
    }
    printf("%llu floats, %llu wrong\n", 2ULL * (last - first), (unsigned long long)wrong);
    return wrong != 0;
}

int main(int argc, char **argv)
{
    if (argc == 3)
        return check_every_float(strtoull(argv[1], NULL, 10), strtoull(argv[2], NULL, 10));

    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_refuses_what_json_does),
        cmocka_unit_test(test_reads_edge_cases),
        cmocka_unit_test(test_reads_a_sample),
        cmocka_unit_test(test_reads_lists_and_finds_their_faults),
        cmocka_unit_test(test_prints_as_python_does),
        cmocka_unit_test(test_prints_lists),
        cmocka_unit_test(test_prints_counts),
        cmocka_unit_test(test_keeps_short_numbers_short),
        cmocka_unit_test(test_prints_a_sample),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
