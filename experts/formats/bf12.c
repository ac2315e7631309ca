#include "experts/formats/bf12.h"

#include "base/per_cpu.h"

enum { VALUES = PANEL_ROWS * STEP, PLANE_VALUES = WORD_PLANE / 2 };

/* Separates a step of plain bf16 into its low bytes and its high bytes, in the order that bf12.h
 * draws. */
static void split(const uint16_t *restrict plain, uint16_t *restrict lows, uint16_t *restrict highs)
{
    for (size_t at = 0; at < VALUES / 2; at += PLANE_VALUES) {
        const uint16_t *a = plain + 2 * at, *b = a + PLANE_VALUES;
        for (size_t i = 0; i < PLANE_VALUES; i++) {
            lows[at + i] = (uint16_t)((a[i] & 0xff) | b[i] << 8);
            highs[at + i] = (uint16_t)((a[i] & 0xff00) | b[i] >> 8);
        }
    }
}

/* Fills the table and replaces each high byte by its index, the quick way. It works for most steps:
 * those whose high bytes, without their signs, lie among seven consecutive values, plus one smaller
 * value, such as a zero's. The table lists those eight with each sign. Otherwise it returns false,
 * and changes nothing. */
static bool index_by_range(uint8_t highs[restrict VALUES], uint8_t *restrict table)
{
    enum { SIGN = 0x80, RANGE = BF12_HEADER_BYTES / 2 };
    uint8_t least = UINT8_MAX, most = RANGE - 1, strays = 0;

    for (size_t i = 0; i < VALUES; i++) {
        uint8_t magnitude = highs[i] % SIGN;
        least = magnitude < least ? magnitude : least;
        most = magnitude > most ? magnitude : most;
    }
    uint8_t below = most - (RANGE - 1);
    for (size_t i = 0; i < VALUES; i++)
        strays |= (highs[i] % SIGN <= below) & (highs[i] % SIGN != least);
    if (strays || SIGN + most == BF12_SPILLS)
        return false;
    for (size_t i = 0; i < BF12_HEADER_BYTES; i++)
        table[i] = (uint8_t)(i / RANGE * SIGN + (i % RANGE ? below + i % RANGE : least));
    for (size_t i = 0; i < VALUES; i++) {
        uint8_t magnitude = highs[i] % SIGN, raised = magnitude > below ? magnitude : below;
        highs[i] = (uint8_t)((highs[i] & SIGN ? RANGE : 0) + raised - below);
    }
    return true;
}

/* Lists the different high bytes in table, and replaces each high byte by its index. Returns false,
 * and leaves highs alone, if there are more than 16, or if one is the BF12_SPILLS marker. */
static bool index_by_census(uint8_t highs[VALUES], uint8_t *table)
{
    uint8_t seen[256] = {0}, indexes[256], count = 0;

    memset(table, 0, BF12_HEADER_BYTES); /* old bytes in unused entries could read as a spill */
#pragma GCC unroll 8
    for (size_t i = 0; i < VALUES; i++)
        seen[highs[i]] = 1;
    for (size_t first = 0; first < 256; first += 8) {
        uint64_t eight;
        for (memcpy(&eight, seen + first, sizeof eight); eight; eight &= eight - 1) {
            size_t high = first + (size_t)__builtin_ctzll(eight) / 8;
            if (count == BF12_HEADER_BYTES || high == BF12_SPILLS)
                return false;
            indexes[high] = count;
            table[count++] = (uint8_t)high;
        }
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < VALUES; i++)
        highs[i] = indexes[highs[i]];
    return true;
}

/* Packs one nibble of each of a step's 1,024 bytes, the low one if shift is 0 and the high one if
 * it is 4. Each two planes of bytes become one plane of nibbles, with the first in the low
 * halves. */
static ALWAYS_INLINE void fold(const uint8_t *restrict bytes, unsigned shift,
                               uint8_t *restrict nibbles)
{
    for (size_t at = 0; at < VALUES / 2; at += WORD_PLANE) {
        const uint8_t *first = bytes + 2 * at, *second = first + WORD_PLANE;
        for (size_t i = 0; i < WORD_PLANE; i++)
            nibbles[at + i] = (uint8_t)((first[i] >> shift & 15) | second[i] >> shift << 4);
    }
}

PER_CPU void bf12_pack(const uint16_t plain[PANEL_ROWS * STEP], uint8_t *header,
                       struct spill_area *spills)
{
    uint8_t *planes = header + BF12_HEADER_BYTES;
    uint16_t halves[VALUES / 2];
    uint8_t *highs = (uint8_t *)halves;

    split(plain, (void *)planes, halves);
    if (!index_by_range(highs, header) && !index_by_census(highs, header)) {
        uint8_t *spill = spills->start + atomic_fetch_add(&spills->used, BF12_SPILL_BYTES);
        int64_t distance = spill - header;
        fold(highs, 4, spill);
        memcpy(header, &distance, sizeof distance);
        header[BF12_HEADER_BYTES - 1] = BF12_SPILLS;
    }
    fold(highs, 0, planes + BF12_LOW_BYTES);
}
