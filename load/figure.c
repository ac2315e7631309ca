#include "load/figure.h"

#include <math.h>
#include <stdio.h>

struct figure figure(double value)
{
    struct figure f = {"-"};

    if (isfinite(value))
        snprintf(f.text, sizeof f.text, "%.*f", (value < 100) + (value < 10) + (value < 1), value);
    return f;
}

struct figure latency_figure(double ms, bool is_lower_bound, const char *unit)
{
    struct figure f = {"never"};

    if (!isinf(ms))
        snprintf(f.text, sizeof f.text, "%s%.20s%s", is_lower_bound ? ">=" : "", figure(ms).text,
                 unit);
    return f;
}

void repeat(const char *text, size_t times)
{
    while (times-- > 0)
        fputs(text, stdout);
}
