#include "experts/storage/digest.h"

#include <string.h>

#include "base/per_cpu.h"
#include "base/random.h"
#include "experts/storage/cells.h"

/* Written with vectors, because from plain loops gcc keeps the hashes in memory, or in scalars. */
enum { VECTOR_WORDS = 8, PLANE_VECTORS = PANEL_ROWS / VECTOR_WORDS };
typedef uint32_t word_vector __attribute__((vector_size(4 * VECTOR_WORDS)));

/* Hashes one more plane, each row into its own lane. A lane's result is one-to-one in its old hash
 * and in its word, so changing a single word always changes the hash. A multiplication here would
 * slow loading by a twentieth. */
static ALWAYS_INLINE void absorb(word_vector hashes[PLANE_VECTORS], const uint8_t *words)
{
    EACH (v, PLANE_VECTORS) {
        word_vector word;
        memcpy(&word, words + v * sizeof word, sizeof word);
        hashes[v] = (hashes[v] << 7 | hashes[v] >> 25) + word;
    }
}

/* Spreads every bit of a hash over the others, so that changes do not cancel in the lanes' sums. */
static ALWAYS_INLINE uint32_t mix(uint32_t hash)
{
    hash *= 0x9e3779b1U;
    return hash ^ hash >> 15;
}

/* Adds two hashes of each row to its lane, mixed with each other and with the place. */
static ALWAYS_INLINE void add_hashes(struct digest *restrict digest, uint64_t place,
                                     const uint8_t *evens, const uint8_t *odds)
{
    const uint64_t seed = random_word(0, place);

    EACH_ROW (r) {
        const uint32_t high = mix(word_at(odds + 4 * r) ^ (uint32_t)(seed >> 32));
        digest->lanes[r] +=
            (uint64_t)high << 32 | mix(mix(word_at(evens + 4 * r) ^ (uint32_t)seed) ^ high);
    }
}

/* Even and odd planes go into two hashes, so that one addition need not wait for another. */
PER_CPU void digest_add(struct digest *digest, uint64_t place, const void *planes, size_t count)
{
    const uint8_t *at = planes;
    word_vector even[PLANE_VECTORS] = {0}, odd[PLANE_VECTORS] = {0};

    for (; count >= 2; count -= 2, at += 2 * WORD_PLANE) {
        absorb(even, at);
        absorb(odd, at + WORD_PLANE);
    }
    if (count)
        absorb(even, at);
    add_hashes(digest, place, (const uint8_t *)even, (const uint8_t *)odd);
}

PER_CPU void digest_add_pair(struct digest *digest, uint64_t place, const void *first,
                             const void *second)
{
    add_hashes(digest, place, first, second);
}

uint64_t digest_value(const struct digest *digest)
{
    uint64_t value = 0;

    for (size_t r = 0; r < PANEL_ROWS; r++)
        value += digest->lanes[r] * (random_word(1, r) | 1);
    return value;
}
