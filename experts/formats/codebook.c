/* codebook.c - rearranges codebook_data.h's entries into struct grid's two forms. */
#include "experts/formats/codebook.h"

/* Weight i's code, moved to bit `to`. */
#define CODE(entry, i, to) (((uint32_t)(entry) >> 4 * (i)&7) << (to))

#define QUAD(entry, i, spacing)                                                                \
    (CODE(entry, i, 0) | CODE(entry, (i) + 1, spacing) | CODE(entry, (i) + 2, 2 * (spacing)) | \
     CODE(entry, (i) + 3, 3 * (spacing)))

#define WORD(entry)        QUAD(entry, 0, 8) | QUAD(entry, 4, 8) << 4,
#define FIRST_OF_8(entry)  QUAD(entry, 0, 2),
#define SECOND_OF_8(entry) QUAD(entry, 4, 2),
#define FIRST_OF_4(entry)  (entry) % 256,
#define SECOND_OF_4(entry) (entry) / 256,

/* An index of index_bits bits cannot miss, because a grid has exactly 2^index_bits entries. */
#define DEFINE_GRID(name, ENTRIES, index_bits, weights)                                       \
    static const uint32_t name##_words[] = {ENTRIES(WORD)};                                   \
    _Static_assert(COUNT_OF(name##_words) == 1 << (index_bits), "an entry is missing");       \
    static const _Alignas(CACHE_LINE)                                                         \
        uint8_t name##_halves[] = {ENTRIES(FIRST_OF_##weights) ENTRIES(SECOND_OF_##weights)}; \
    const struct grid grid_##name = {name##_words, name##_halves}

DEFINE_GRID(iq2_xxs, IQ2_XXS_ENTRIES, 8, 8);
DEFINE_GRID(iq2_xs, IQ2_XS_ENTRIES, 9, 8);
DEFINE_GRID(iq2_s, IQ2_S_ENTRIES, 10, 8);
DEFINE_GRID(iq3_xxs, IQ3_XXS_ENTRIES, 8, 4);
DEFINE_GRID(iq3_s, IQ3_S_ENTRIES, 9, 4);
