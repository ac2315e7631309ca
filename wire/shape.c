#include "wire/shape.h"

#include <stdint.h>
#include <stdio.h>

#include "base/decimal.h"

size_t shape_product(const struct shape *shape, size_t dimensions)
{
    size_t product = 1;

    for (size_t i = 0; i < dimensions; i++)
        if (__builtin_mul_overflow(product, shape->lengths[i], &product))
            product = SIZE_MAX; /* a later length of 0 still gives 0 */
    return product;
}

size_t shape_lists_at(const struct shape *shape, size_t nth)
{
    size_t lists = 0;

    for (size_t i = shape->rank; i-- > 0 && nth % shape->lengths[i] == 0; lists++)
        nth /= shape->lengths[i];
    return lists;
}

struct shape_text shape_text(const struct shape *shape)
{
    struct shape_text out = {""};
    char *at = out.text;

    for (size_t i = 0; i < shape->rank; i++)
        at = decimal_print_count(stpcpy(at, i ? ", " : ""), shape->lengths[i]);
    *at = '\0';
    return out;
}

/* Sets the index along each dimension of the nth value in row-major order. */
static void split_index(const struct shape *shape, size_t nth, size_t indexes[MAX_RANK])
{
    for (size_t i = shape->rank; i-- > 0; nth /= shape->lengths[i])
        indexes[i] = nth % shape->lengths[i];
}

struct shape_text shape_place(const struct shape *shape, size_t nth)
{
    struct shape_text out = {""};
    char *at = out.text;
    size_t indexes[MAX_RANK];

    split_index(shape, nth, indexes);
    for (size_t i = 0; i < shape->rank; i++)
        at += sprintf(at, "[%zu]", indexes[i]);
    return out;
}

size_t shape_column_major(const struct shape *shape, size_t nth)
{
    size_t indexes[MAX_RANK], index = 0;

    split_index(shape, nth, indexes);
    for (size_t i = shape->rank; i-- > 0;)
        index = index * shape->lengths[i] + indexes[i];
    return index;
}
