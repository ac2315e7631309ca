#include "server/body/tensor.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/half.h"

size_t shape_product(const struct shape *shape, size_t dimensions)
{
    size_t product = 1;

    for (size_t i = 0; i < dimensions; i++)
        if (__builtin_mul_overflow(product, shape->lengths[i], &product))
            product = SIZE_MAX; /* a later length of 0 still gives 0 */
    return product;
}

struct shape_text shape_text(const struct shape *shape)
{
    struct shape_text out = {""};
    char *at = out.text;

    for (size_t i = 0; i < shape->rank; i++)
        at += sprintf(at, "%s%zu", i ? ", " : "", shape->lengths[i]);
    return out;
}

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

static ALWAYS_INLINE double load(enum dtype dtype, const char *at)
{
    union {
        double f64;
        float f32;
        uint16_t half;
        int64_t i64;
        int32_t i32;
    } value;

    switch (dtype) {
    case DTYPE_F64:
        return memcpy(&value, at, 8), value.f64;
    case DTYPE_I64:
        return memcpy(&value, at, 8), (double)value.i64;
    case DTYPE_F32:
        return memcpy(&value, at, 4), value.f32;
    case DTYPE_I32:
        return memcpy(&value, at, 4), value.i32;
    case DTYPE_F16:
        return memcpy(&value, at, 2), f16_to_f32(value.half);
    default:
        return memcpy(&value, at, 2), bf16_to_f32(value.half);
    }
}

static size_t column_major_index(const struct shape *shape, size_t nth)
{
    size_t indexes[MAX_RANK], index = 0;

    split_index(shape, nth, indexes);
    for (size_t i = shape->rank; i-- > 0;)
        index = index * shape->lengths[i] + indexes[i];
    return index;
}

double tensor_value(const struct tensor *t, size_t nth)
{
    size_t size = dtypes[t->dtype].bytes;
    const char *at = t->data + size * (t->column_major ? column_major_index(&t->shape, nth) : nth);
    char swapped[sizeof(double)] = {0};

    for (size_t i = 0; t->big_endian && i < size; i++)
        swapped[i] = at[size - 1 - i];
    return load(t->dtype, t->big_endian ? swapped : at);
}

static ALWAYS_INLINE void widen_halves(const char *halves, size_t count, float (*to_f32)(uint16_t),
                                       float *out)
{
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        uint16_t half;
        memcpy(&half, halves + i * sizeof half, sizeof half);
        out[i] = to_f32(half);
    }
}

static void widen(const struct tensor *t, float *out, size_t count)
{
    bool plain = !t->column_major && !t->big_endian;
    const char *data = t->data;

    if (plain && t->dtype == DTYPE_F32) {
        memcpy(out, data, count * sizeof *out);
    } else if (plain && t->dtype == DTYPE_BF16) {
        widen_halves(data, count, bf16_to_f32, out);
    } else if (plain && t->dtype == DTYPE_F16) {
        widen_halves(data, count, f16_to_f32, out);
    } else {
        for (size_t i = 0; i < count; i++)
            out[i] = (float)(plain ? load(t->dtype, data + i * dtypes[t->dtype].bytes)
                                   : tensor_value(t, i));
    }
}

/* The first value whose magnitude is not below limit, NaN included; else count. */
static size_t first_beyond(const float *values, size_t count, float limit)
{
    int any = 0;
    size_t first = 0;

#pragma omp simd reduction(| : any)
    for (size_t i = 0; i < count; i++)
        any |= !(fabsf(values[i]) < limit);
    while (any && fabsf(values[first]) < limit)
        first++;
    return any ? first : count;
}

enum status tensor_to_f32(struct tensor *t, struct budget *budget, struct error *err)
{
    size_t count = shape_values(&t->shape);

    if (t->buffer.bytes)
        return OK;
    TRY(buffer_take(&t->buffer, budget, count * sizeof(float), FOR_WORK, err));

    float *values = (float *)t->buffer.bytes;
    widen(t, values, count);
    size_t bad = first_beyond(values, count, INFINITY);
    if (bad < count)
        return fail(err, ERR_INVALID, "%s%s is %g, which is not finite in f32", t->name,
                    shape_place(&t->shape, bad).text, tensor_value(t, bad));
    t->data = t->buffer.bytes;
    t->dtype = DTYPE_F32;
    t->column_major = t->big_endian = false;
    return OK;
}

static ALWAYS_INLINE void narrow(const float *values, size_t count, uint16_t (*to_half)(float),
                                 char *out)
{
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        uint16_t half = to_half(values[i]);
        memcpy(out + i * sizeof half, &half, sizeof half);
    }
}

enum status result_write(const struct result *result, char *out, struct error *err)
{
    const float *values = result->values;
    size_t count = shape_values(&result->shape);
    bool f16 = result->dtype == DTYPE_F16;

    if (!f16 && result->dtype != DTYPE_BF16) {
        memcpy(out, result->values, result_bytes(result));
        return OK;
    }

    size_t bad = first_beyond(values, count, f16 ? 65520.0F : 0x1.ffp127F); /* round to infinity */
    if (bad < count)
        return fail(err, ERR_OVERFLOW, "%s%s is %g, which overflows %s; ask for ?dtype=f32",
                    result->name, shape_place(&result->shape, bad).text, (double)values[bad],
                    dtypes[result->dtype].name);
    if (f16)
        narrow(values, count, f32_to_f16, out);
    else
        narrow(values, count, f32_to_bf16, out);
    return OK;
}
