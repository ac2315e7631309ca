/* half.h - the two 16-bit float types. Widening is exact; narrowing rounds to nearest, ties to
 * even. None of these depends on the flush-to-zero mode, and all vectorize. */
#pragma once

#include <stdint.h>
#include <string.h>

static inline uint32_t f32_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float f32_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float bf16_to_f32(uint16_t half)
{
    return f32_from_bits((uint32_t)half << 16);
}

/* value must not be NaN. Past the largest bf16, the result is infinite. */
static inline uint16_t f32_to_bf16(float value)
{
    uint32_t bits = f32_to_bits(value);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float f16_to_f32(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fff;
    uint32_t rebias = (magnitude >= 0x7c00 ? 255U - 31 : 127U - 15) << 23;
    uint32_t subnormal = f32_to_bits((float)(int32_t)magnitude * 0x1p-24F);
    return f32_from_bits(sign | (magnitude < 0x400 ? subnormal : (magnitude << 13) + rebias));
}

/* From 65,520 up, and for NaN, the result is infinite. */
static inline uint16_t f32_to_f16(float value)
{
    uint32_t bits = f32_to_bits(value), magnitude = bits & 0x7fffffff;
    uint32_t normal = (magnitude - ((127U - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* The last place of 0.5 is worth 2^-24, as a subnormal's is, so the addition rounds. */
    uint32_t subnormal = f32_to_bits(f32_from_bits(magnitude) + 0.5F) - f32_to_bits(0.5F);
    uint32_t finite = magnitude < f32_to_bits(0x1p-14F) ? subnormal : normal;
    return (uint16_t)((bits >> 16 & 0x8000) | (finite < 0x7c00 ? finite : 0x7c00));
}
