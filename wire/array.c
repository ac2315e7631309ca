#include "wire/array.h"

#include <math.h>
#include <stdatomic.h>

#include "base/half.h"

enum { MIN_PIECE_VALUES = 1 << 17 };

size_t first_beyond(const float *values, float limit)
{
    size_t first = 0;

    while (fabsf(values[first]) < limit)
        first++;
    return first;
}

struct writing {
    const struct named_array *array;
    size_t count, pieces;
    char *out;
    float limit; /* the magnitude from which a value rounds to infinity in 16 bits */
    atomic_bool overflows;
};

/* Converts count floats to 16 bits each with to_half, and notes in w if any overflows. */
static ALWAYS_INLINE void narrow(struct writing *w, const float *values, size_t count,
                                 uint16_t (*to_half)(float), char *out)
{
    float limit = w->limit;
    int beyond = 0;

#pragma omp simd reduction(| : beyond)
    for (size_t i = 0; i < count; i++) {
        uint16_t half = to_half(values[i]);
        memcpy(out + i * sizeof half, &half, sizeof half);
        beyond |= !(fabsf(values[i]) < limit);
    }
    if (beyond)
        w->overflows = true;
}

/* Writes one of the w->pieces equal pieces of the array to its place in w->out. It narrows floats
 * for F16 and BF16, noting any overflow in w, and copies other types. A worker may run it. */
static void write_piece(void *context, size_t piece)
{
    struct writing *w = context;
    enum dtype dtype = w->array->dtype;
    size_t first = w->count * piece / w->pieces, count = w->count * (piece + 1) / w->pieces - first;
    const float *values = (const float *)w->array->values + first;
    char *out = w->out + first * dtypes[dtype].bytes;

    if (dtype == DTYPE_F16)
        narrow(w, values, count, f32_to_f16, out);
    else if (dtype == DTYPE_BF16)
        narrow(w, values, count, f32_to_bf16, out);
    else
        memcpy(out, values, count * sizeof *values);
}

enum status array_write(const struct named_array *array, char *out, struct workers *workers,
                        struct error *err)
{
    const float *values = array->values;
    size_t count = shape_values(&array->shape);
    struct writing w = {array, count, pieces_for(count, MIN_PIECE_VALUES), out,
                        .limit = array->dtype == DTYPE_F16 ? 65520.0F : 0x1.ffp127F};

    workers_share(workers, w.pieces, write_piece, &w);
    if (!w.overflows)
        return OK;

    size_t bad = first_beyond(values, w.limit);
    return fail(err, ERR_OVERFLOW, "%s%s is %g, which overflows %s", array->name,
                shape_place(&array->shape, bad).text, (double)values[bad],
                dtypes[array->dtype].name);
}
