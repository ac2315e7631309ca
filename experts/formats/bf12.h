/* bf12.h - bf16 weights in three quarters of the memory, with not a bit lost.
 *
 * A bf16's high byte is its sign and most of its exponent, and the 1,024 weights in a step seldom
 * have more than 16 different ones. So the header lists those, and each weight keeps its low byte
 * and a 4-bit index. Two planes of plain bf16, with values a and b side by side, become
 *
 *     lows    | low(a)  | low(b)  |      8 planes
 *     highs   | high(b) | high(a) |      a nibble for each byte, two such to a plane: 4 planes
 *
 * A step with more than 16 different high bytes spills. Its nibbles are then the low halves of
 * those bytes, and four more planes, with the high halves, lie in a spill area. The header holds
 * their distance from itself, not their address, so the weights can be moved as one block.
 */
#pragma once

#include <stdatomic.h>
#include <string.h>

#include "experts/formats/format.h"

enum {
    BF12_LOW_BYTES = 8 * WORD_PLANE,
    BF12_SPILL_BYTES = 4 * WORD_PLANE,
    BF12_SPILLS = 0xff, /* marks a spilled step, as its header's last byte */
};

/* Memory that is handed out to the steps that spill, front to back. Threads may share it. */
struct spill_area {
    uint8_t *start; /* aligned to CACHE_LINE, with room for bf12_most_spilled */
    atomic_size_t used;
};

/* The room that is needed if every step in so many bytes of packed panels spills. */
static inline size_t bf12_most_spilled(size_t packed_bytes)
{
    return packed_bytes / format_step_bytes(&formats[FORMAT_BF12]) * BF12_SPILL_BYTES;
}

/* The spilled planes of the step that has this header, or NULL if it has none. */
static ALWAYS_INLINE const uint8_t *bf12_spill(const uint8_t *header)
{
    int64_t distance;

    if (__builtin_expect(header[BF12_HEADER_BYTES - 1] != BF12_SPILLS, 1))
        return NULL;
    memcpy(&distance, header, sizeof distance);
    const uint8_t *spill = header + distance;
    if (!spill) /* tells the compiler that a caller's test for NULL is the test above */
        __builtin_unreachable();
    return spill;
}

/* Packs a step of plain bf16: writes the header, and the planes that follow it. If the step spills,
 * it takes BF12_SPILL_BYTES from spills. */
void bf12_pack(const uint16_t plain[PANEL_ROWS * STEP], uint8_t *header, struct spill_area *spills);
