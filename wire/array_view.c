#include "wire/array_view.h"

#include <math.h>
#include <stdatomic.h>

#include "base/half.h"
#include "wire/array.h"

enum {
    MIN_PIECE_VALUES = 1 << 17,
    GATHER_ROWS = 64,
    GATHER_COLUMNS = 16,
};

/* Reads one value, which need not be aligned, as a float. */
typedef float loader(const char *at);

static float load_f64(const char *at)
{
    double value;
    memcpy(&value, at, sizeof value);
    return (float)value;
}

static float load_f32(const char *at)
{
    float value;
    memcpy(&value, at, sizeof value);
    return value;
}

static float load_f16(const char *at)
{
    uint16_t half;
    memcpy(&half, at, sizeof half);
    return f16_to_f32(half);
}

static float load_bf16(const char *at)
{
    uint16_t half;
    memcpy(&half, at, sizeof half);
    return bf16_to_f32(half);
}

/* The value of size bytes at that index of the data, in native byte order, in a word's low
 * bytes. */
static ALWAYS_INLINE uint64_t bits_at(const struct array_view *t, size_t index, size_t size)
{
    uint64_t word = 0;

    memcpy(&word, t->data + index * size, size);
    return t->big_endian ? __builtin_bswap64(word) >> (64 - 8 * size) : word;
}

double view_value(const struct array_view *view, size_t nth)
{
    size_t index = view->column_major ? shape_column_major(&view->shape, nth) : nth;
    union {
        uint64_t word;
        double f64;
        float f32;
        uint16_t half;
        int64_t i64;
        int32_t i32;
    } value = {bits_at(view, index, dtypes[view->dtype].bytes)};

    switch (view->dtype) {
    case DTYPE_F64:
        return value.f64;
    case DTYPE_I64:
        return (double)value.i64;
    case DTYPE_F32:
        return value.f32;
    case DTYPE_I32:
        return value.i32;
    case DTYPE_F16:
        return f16_to_f32(value.half);
    default:
        return bf16_to_f32(value.half);
    }
}

/* Widening to f32. A row is an innermost list. */

struct widening {
    const struct array_view *view;
    size_t rows, width, pieces;
    float *out;
    atomic_bool not_finite;
};

/* Converts count consecutive values, of size bytes each, to f32. Returns whether all are finite. */
static ALWAYS_INLINE bool widen_in_order(const char *data, size_t count, loader *load, size_t size,
                                         float *out)
{
    int beyond = 0;

#pragma omp simd reduction(| : beyond)
    for (size_t i = 0; i < count; i++) {
        out[i] = load(data + i * size);
        beyond |= !(fabsf(out[i]) < INFINITY);
    }
    return !beyond;
}

/* Converts up to GATHER_ROWS rows of a column-major or big-endian array to row-major f32. It takes
 * GATHER_COLUMNS columns at a time, so that it uses all of each cache line that it reads. */
static ALWAYS_INLINE void widen_strided(const struct widening *w, size_t first, size_t rows,
                                        loader *load, size_t size)
{
    const struct array_view t = *w->view;
    struct shape leading = t.shape;
    size_t width = w->width, stride = t.column_major ? w->rows : 1, starts[GATHER_ROWS];
    float *out = w->out + first * width;

    leading.rank--;
    for (size_t r = 0; r < rows; r++)
        starts[r] = t.column_major ? shape_column_major(&leading, first + r) : (first + r) * width;
    for (size_t left = 0; left < width; left += GATHER_COLUMNS) {
        size_t right = min_size(left + GATHER_COLUMNS, width);
        for (size_t r = 0; r < rows; r++) {
            size_t ahead = min_size(right + GATHER_COLUMNS + r % GATHER_COLUMNS, width - 1);
            __builtin_prefetch(t.data + (starts[r] + ahead * stride) * size);
            __builtin_prefetch(out + r * width + ahead, 1);
#pragma GCC unroll 4
            for (size_t c = left; c < right; c++) {
                uint64_t word = bits_at(&t, starts[r] + c * stride, size);
                out[r * width + c] = load((const char *)&word);
            }
        }
    }
}

/* Converts one of the w->pieces equal runs of rows to f32, and notes in w if a value is not
 * finite. */
static ALWAYS_INLINE void widen_as(struct widening *w, size_t piece, loader *load, size_t size)
{
    const struct array_view *t = w->view;
    size_t first = w->rows * piece / w->pieces, end = w->rows * (piece + 1) / w->pieces;
    const char *data = t->data + first * w->width * size;
    float *out = w->out + first * w->width;
    size_t count = (end - first) * w->width;
    bool finite;

    if (t->column_major || t->big_endian) {
        for (; first < end; first += GATHER_ROWS)
            widen_strided(w, first, min_size(GATHER_ROWS, end - first), load, size);
        finite = widen_in_order((const char *)out, count, load_f32, sizeof *out, out);
    } else {
        finite = widen_in_order(data, count, load, size, out);
    }
    if (!finite)
        w->not_finite = true;
}

/* Converts one piece of the array's rows to f32, and sets not_finite in the struct widening if a
 * value is NaN or infinite. A worker may run it. */
static void widen_piece(void *context, size_t piece)
{
    struct widening *w = context;

    switch (w->view->dtype) {
    case DTYPE_F64:
        widen_as(w, piece, load_f64, 8);
        break;
    case DTYPE_F32:
        widen_as(w, piece, load_f32, 4);
        break;
    case DTYPE_F16:
        widen_as(w, piece, load_f16, 2);
        break;
    default:
        widen_as(w, piece, load_bf16, 2);
    }
}

enum status view_to_f32(const struct array_view *t, float *out, struct workers *workers,
                        struct error *err)
{
    size_t count = shape_values(&t->shape), width = t->shape.lengths[t->shape.rank - 1];
    struct widening w = {t, count ? count / width : 0, width, pieces_for(count, MIN_PIECE_VALUES),
                         .out = out};

    workers_share(workers, w.pieces, widen_piece, &w);
    if (!w.not_finite)
        return OK;

    size_t bad = first_beyond(out, INFINITY);
    return fail(err, ERR_INVALID, "%s%s is %g, which is not finite in f32", t->name,
                shape_place(&t->shape, bad).text, view_value(t, bad));
}

struct array_view view_of_safetensor(const void *file, const struct safetensor *tensor)
{
    struct array_view view = {.data = (const char *)file + tensor->offset, .dtype = tensor->dtype};

    _Static_assert((int)SAFETENSORS_MAX_RANK <= MAX_RANK, "a shape must hold every length");
    for (; view.shape.rank < tensor->rank; view.shape.rank++)
        view.shape.lengths[view.shape.rank] = tensor->shape[view.shape.rank];
    return view;
}
