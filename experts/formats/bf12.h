/* bf12.h - bf16 weights in three quarters of the memory, with not a bit lost.
 *
 * A bf16's high byte is its sign and most of its exponent, and the 1,024 weights in a step seldom
 * have more than 16 different ones. So the header lists those, and each weight keeps its low byte
 * and a 4-bit index. Two planes of plain bf16, with values a and b side by side, become
 *
 *     lows    | low(a)  | low(b)  |      8 planes
 *     highs   | high(b) | high(a) |      a nibble for each byte, two such to a plane: 4 planes
 *
 * A step with more high bytes spills: the nibbles are their low halves, and the header points
 * to four planes of their high halves.
 */
#pragma once

#include <string.h>

#include "experts/formats/format.h"

enum {
    BF12_LOW_BYTES = 8 * WORD_PLANE,
    BF12_SPILL_BYTES = 4 * WORD_PLANE,
    BF12_SPILLS = 0xff, /* a header's last byte; a step that has this high byte always spills */
};

static ALWAYS_INLINE uint8_t *bf12_spill(const uint8_t header[BF12_HEADER_BYTES])
{
    uint8_t *spill = NULL;

    if (__builtin_expect(header[BF12_HEADER_BYTES - 1] == BF12_SPILLS, 0)) {
        memcpy(&spill, header, sizeof spill);
        if (!spill)
            __builtin_unreachable();
    }
    return spill;
}

/* Writes a header and its step from a step of plain bf16. Fails only for want of memory. */
MUST_CHECK bool bf12_pack(const uint16_t plain[PANEL_ROWS * STEP], uint8_t *header);

/* Frees the spills of consecutive steps, which may also be still zero. */
void bf12_release(const uint8_t *header, size_t steps);
