#include "experts/storage/digest.h"

#include "base/random.h"
#include "experts/storage/cells.h"

/* Hashes one more word. It is one-to-one in either argument, so changing a single word always
 * changes the hash. */
static ALWAYS_INLINE uint32_t mix(uint32_t hash, uint32_t word)
{
    hash = (hash ^ word) * 0x9e3779b1U;
    return hash ^ hash >> 15;
}

/* Even and odd planes go into two hashes, so that one multiplication need not wait for another. */
PER_CPU void digest_add(struct digest *digest, uint64_t place, const void *planes, size_t count)
{
    const uint8_t *at = planes;
    const uint64_t seed = random_word(0, place);
    plane even, odd;

    EACH_ROW (r) {
        even[r] = (uint32_t)seed;
        odd[r] = (uint32_t)(seed >> 32);
    }
    for (; count >= 2; count -= 2, at += 2 * WORD_PLANE) {
        EACH (r, PANEL_ROWS) {
            even[r] = mix(even[r], word_at(at + 4 * r));
            odd[r] = mix(odd[r], word_at(at + WORD_PLANE + 4 * r));
        }
    }
    for (size_t r = 0; count && r < PANEL_ROWS; r++)
        even[r] = mix(even[r], word_at(at + 4 * r));
    EACH_ROW (r)
        digest->lanes[r] += (uint64_t)odd[r] << 32 | mix(even[r], odd[r]);
}

uint64_t digest_value(const struct digest *digest)
{
    uint64_t value = 0;

    for (size_t r = 0; r < PANEL_ROWS; r++)
        value += digest->lanes[r] * (random_word(1, r) | 1);
    return value;
}
