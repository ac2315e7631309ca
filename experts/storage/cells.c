#include "experts/storage/cells.h"

/* Transposing -------------------------------------------------------------------------------- */

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif

/* Lane i of one vector of n and of the next, then lane i + 1 of both, and so on. */
#define ZIP_4(i, n)  (i), (i) + (n), (i) + 1, (i) + 1 + (n)
#define ZIP_16(i, n) ZIP_4(i, n), ZIP_4((i) + 2, n), ZIP_4((i) + 4, n), ZIP_4((i) + 6, n)

/* Defines a cells_transpose that works on squares of side x side words. A square of 2^k rows is
 * transposed by interleaving its upper half with its lower half k times. */
#define DEFINE_TRANSPOSE(name, side)                                                           \
    static void name(struct cells cells, size_t words, plane *planes)                          \
    {                                                                                          \
        uint32_t __attribute__((vector_size(4 * (side)))) rows[side], zipped[side];            \
                                                                                               \
        for (size_t r = 0; r < PANEL_ROWS; r += (side)) {                                      \
            for (size_t w = 0; w < words; w += (side)) {                                       \
                EACH (i, side)                                                                 \
                    memcpy(&rows[i], cells_from(cells, r + i, 0).first + 4 * w, sizeof *rows); \
                EACH (k, (unsigned)__builtin_ctz(side)) {                                      \
                    EACH (i, (side) / 2) {                                                     \
                        __typeof__(*rows) a = rows[i], b = rows[i + (side) / 2];               \
                        zipped[2 * i] = SHUFFLE(a, b, ZIP_##side(0, side));                    \
                        zipped[2 * i + 1] = SHUFFLE(a, b, ZIP_##side((side) / 2, side));       \
                    }                                                                          \
                    EACH (i, side)                                                             \
                        rows[i] = zipped[i];                                                   \
                }                                                                              \
                EACH (i, side)                                                                 \
                    memcpy(&planes[w + i][r], &rows[i], sizeof *rows);                         \
            }                                                                                  \
        }                                                                                      \
    }

DEFINE_TRANSPOSE(transpose_by_4, 4)

#if PER_CPU_CLONES
__attribute__((target("avx512f"))) static void transpose_by_16(struct cells, size_t, plane *);
DEFINE_TRANSPOSE(transpose_by_16, 16)
#endif

void cells_transpose(const struct cells *cells, size_t words, plane *planes)
{
#if PER_CPU_CLONES
    if (__builtin_cpu_supports("avx512f")) {
        transpose_by_16(*cells, words, planes);
        return;
    }
#endif
    transpose_by_4(*cells, words, planes);
}

/* Strided gathering -------------------------------------------------------------------------- */

/* Reads a cell of `size` bytes as a number. */
static ALWAYS_INLINE uint32_t cell_at(const uint8_t *bytes, size_t size, size_t row_pitch)
{
    uint16_t half;

    if (row_pitch > size || size == 4) /* reading a whole word lets the compiler load vectors */
        return word_at(bytes) & UINT32_MAX >> (32 - 8 * size);
    if (size == 1)
        return *bytes;
    memcpy(&half, bytes, sizeof half);
    return half;
}

/* Packs each row's cells of `size` bytes into 32-bit words, first cell lowest, and sets
 * planes[w][r] to word w of row r. It is inlined for a constant cell size and row pitch. */
static ALWAYS_INLINE void gather_strided(struct cells cells, size_t size, size_t row_pitch,
                                         size_t words, plane *planes)
{
    const unsigned per_word = 4 / size;

    for (size_t w = 0; w < words; w++, cells.first += per_word * cells.cell_pitch) {
        EACH_ROW (r) {
            uint32_t word = 0;
            EACH (i, per_word)
                word |= cell_at(cells.first + i * cells.cell_pitch + r * row_pitch, size, row_pitch)
                        << 8 * size * i;
            planes[w][r] = word;
        }
    }
}

PER_CPU void cells_gather(const struct cells *cells, size_t size, size_t words, plane *planes)
{
    if (size == 1 && cells->row_pitch == 1)
        gather_strided(*cells, 1, 1, words, planes);
    else if (size == 2 && cells->row_pitch == 2)
        gather_strided(*cells, 2, 2, words, planes);
    else if (size == 2 && cells->row_pitch == 4) /* gate and up alternate */
        gather_strided(*cells, 2, 4, words, planes);
    else if (size == 4 && cells->row_pitch == 4)
        gather_strided(*cells, 4, 4, words, planes);
    else
        gather_strided(*cells, size, cells->row_pitch, words, planes);
}
