/* Packs steps of bf16, and unpacks them as bf12.h draws it. */
#include "experts/formats/bf12.h"

#include <stdlib.h>

#include "tests/support/test.h"

enum { VALUES = PANEL_ROWS * STEP, PLANE_VALUES = WORD_PLANE / 2 };

static unsigned nibble(const uint8_t *planes, size_t pair, size_t byte)
{
    return planes[pair / 2 * WORD_PLANE + byte] >> pair % 2 * 4 & 15;
}

static unsigned unpack(const uint8_t *header, size_t i)
{
    const uint8_t *lows = header + BF12_HEADER_BYTES, *spill = bf12_spill(header);
    size_t pair = i / PLANE_VALUES / 2, byte = i % PLANE_VALUES * 2 + i / PLANE_VALUES % 2;
    unsigned index = nibble(lows + BF12_LOW_BYTES, pair, byte ^ 1);
    unsigned high = spill ? nibble(spill, pair, byte ^ 1) << 4 | index : header[index];

    return high << 8 | lows[pair * WORD_PLANE + byte];
}

/* Either sign, and so many evenly spaced magnitudes of the high byte. */
static void check_step(unsigned least, unsigned count, unsigned spacing)
{
    _Alignas(CACHE_LINE)
        uint8_t packed[BF12_HEADER_BYTES + BF12_LOW_BYTES + 2 * BF12_SPILL_BYTES] = {0};
    uint8_t moved[sizeof packed];
    struct spill_area spills = {.start = packed + sizeof packed - BF12_SPILL_BYTES};
    uint16_t plain[VALUES];
    unsigned most = least + (count - 1) * spacing;

    if (most > 127)
        return;
    for (size_t i = 0; i < VALUES; i++)
        plain[i] = (uint16_t)((lrand48() & 0x80ff) | (least + lrand48() % count * spacing) << 8);
    bf12_pack(plain, packed, &spills);
    memcpy(moved, packed, sizeof packed); /* packed weights hold no addresses */
    memset(packed, 0, sizeof packed);
    assert_int_equal(bf12_spill(moved) != NULL, count > 8 || most == 127);
    for (size_t i = 0; i < VALUES; i++)
        assert_int_equal(unpack(moved, i), plain[i]);
}

static void no_bit_is_lost_and_only_wide_steps_spill(void **state)
{
    (void)state;
    for (unsigned least = 0; least < 128; least++)
        for (unsigned count = 1; count <= 10; count++)
            for (unsigned spacing = 1; spacing <= 3; spacing++)
                check_step(least, count, spacing);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(no_bit_is_lost_and_only_wide_steps_spill)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
