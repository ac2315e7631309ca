/* compiler.h - the few GCC and Clang extensions, and small macros, used everywhere. */
#pragma once

#include <stddef.h>

#define ALWAYS_INLINE       inline __attribute__((always_inline))
#define MUST_CHECK          __attribute__((warn_unused_result))
#define UNUSED              __attribute__((unused))
#define PRINTF(format_, at) __attribute__((format(printf, format_, at)))

/* Unrolls a loop whole, once inlining has made its count a constant. */
#if defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

enum { CACHE_LINE = 64 };

static inline size_t min_size(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t max_size(size_t a, size_t b)
{
    return a > b ? a : b;
}

static inline size_t divide_up(size_t n, size_t unit)
{
    return (n + unit - 1) / unit;
}

static inline size_t round_up(size_t n, size_t unit)
{
    return divide_up(n, unit) * unit;
}

/* Cuts count into the fewest equal pieces of at most `most`, and returns the size of a piece,
 * rounded up. even_share(10, 8) is 5. */
static inline size_t even_share(size_t count, size_t most)
{
    return divide_up(count, divide_up(count, most));
}
