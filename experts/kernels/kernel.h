/* kernel.h - the contract between the layer and the code that is compiled for each CPU.
 *
 * A kernel decodes a patch of weights into registers once, and streams all its tokens past them.
 * So weights are read a single time and in order, and a costly format is no slower in a batch.
 *
 * Each output has a single sum, which takes its inputs in order however the work is cut up. That
 * is what makes results repeatable.
 */
#pragma once

#include "experts/formats/format.h"
#include "experts/kernels/isa.h"
#include "experts/moed.h"

/* The type in which a kernel takes its tokens. They come as blocks, and a block holds one step (32
 * inputs) of one token. */
enum operand {
    OPERAND_F32,
    OPERAND_BF16,
    OPERAND_I8,
    OPERAND_I8_PAIRED,  /* see x86/zen4.c */
    OPERAND_I8_NARROW,  /* see dot_narrow.h */
    OPERAND_I8_HALVES,  /* for formats with a submin for each half of a step */
    OPERAND_I8_BOUNDED, /* OPERAND_I8_NARROW, for weights of 7 bits */
    OPERAND_COUNT,
};

/* In an OPERAND_I8_PAIRED block, the first 16 codes stay within +-120 instead of +-127, so that
 * adding a 4-bit weight to one cannot overflow a byte. */
enum { PAIRED_REACH = 120 };

/* A narrow dot product adds codes 0 and 1 of four quads in one 16-bit lane, and codes 2 and 3 in
 * another. In an OPERAND_I8_BOUNDED block, the magnitudes of such 8 codes add up to at most this,
 * so that weights within +-62 cannot overflow the lane. That raises a block's scale by 1% on
 * average. */
enum { BOUNDED_SUM = INT16_MAX / 62 };

/* 32 inputs, rounded to 8 bits: input i is scale * codes[i].
 *
 * x86's byte products need unsigned weights, so a kernel adds an offset to each weight, and starts
 * its dot product from a correction that cancels the offset. The correction is minus that offset
 * times the sum of the codes. In a narrow or bounded block it is two 16-bit numbers instead: -8
 * times the sum of codes 0 and 1 of every quad, and the same for codes 2 and 3.
 */
struct i8_block {
    int8_t codes[STEP];
    float scale;
    float total; /* scale * the sum of the codes, to multiply a weight's min */
    union {
        int32_t correction;
        float first_total; /* in an OPERAND_I8_HALVES block: the total of the first 16 codes */
    };
    union {
        int32_t first_correction;  /* for the first 16 codes */
        int32_t paired_correction; /* in an OPERAND_I8_PAIRED block */
        float second_total;        /* in an OPERAND_I8_HALVES block */
    };
};

/* The weights' offset that a block's correction cancels. 4-bit codes are stored with an offset of
 * 8, so the operands that mostly meet those need nothing added to them. */
static ALWAYS_INLINE unsigned cancelled_offset(enum operand operand)
{
    return operand == OPERAND_I8 || operand == OPERAND_I8_HALVES ? 128 : 8;
}

/* The size of one block. */
static ALWAYS_INLINE size_t operand_bytes(enum operand operand)
{
    if (operand == OPERAND_F32)
        return STEP * sizeof(float);
    return operand == OPERAND_BF16 ? STEP * sizeof(uint16_t) : sizeof(struct i8_block);
}

/* How far ahead of its reads a kernel prefetches. */
enum { PREFETCH_BYTES = 8192 };

/* The most tokens in a tile. Their sums, 16 KiB, stay in the L1 cache while the steps go by. */
enum { TILE_TOKENS = 128 };

/* One call of a kernel: sums[tokens][PANEL_ROWS] += weights * x, over some steps of one panel. */
struct tile {
    const uint8_t *weights, *end; /* the steps' bytes, which begin with a group's header */
    const uint8_t *next;          /* NULL, or where prefetching goes on after end */
    size_t group_steps;
    const uint8_t *x; /* the tokens' blocks for the first step, back to back */
    size_t x_stride;  /* bytes from one step's blocks to the next's */
    size_t tokens;    /* at most TILE_TOKENS */
    float *sums;
};

struct kernel {
    const char *name;
    enum operand operand;
    void (*tile)(const struct tile *tile);

    /* Runs nothing but the kernel's multiply-adds, to find the CPU's limit. Returns the
     * number of operations, counting two for a multiply-add. */
    double (*peak)(size_t rounds);
};

struct pair;

/* The work between multiplications, on [count][STEP] floats. */
struct block_ops {
    /* Replaces up with the expert's hidden values. gate is NULL for an ungated expert. */
    void (*activate)(const struct moed_activation *activation, const float *gate, float *up,
                     size_t count);

    /* Converts the floats to count blocks of an operand. */
    void (*encode)(enum operand operand, const float *values, size_t count, void *blocks);

    /* Adds one expert's outputs, [panels][count][PANEL_ROWS], to the totals of the tokens that its
     * pairs name, [token][panels][PANEL_ROWS]. If weighted, each output is first multiplied by its
     * pair's weight. */
    void (*merge)(float *totals, const float *outputs, size_t panels, const struct pair *pairs,
                  size_t count, bool weighted);

    /* Copies count floats, and returns whether all are finite. The source is in runs of PANEL_ROWS
     * floats, which begin from_pitch floats apart. `to` may equal `from`, or be NULL to copy
     * nothing. */
    bool (*copy_finite)(float *to, const float *from, size_t count, size_t from_pitch);
};

struct isa {
    const char *name;
    const struct isa *base; /* an older set, which supplies the kernels that this one lacks */
    struct kernel kernels[FORMAT_COUNT]; /* its own: look one up with isa_kernel */
    const struct block_ops *ops;
};

/* The kernel for a format: the set's own, or else that of the nearest base that has one. A base
 * that the CPU cannot run is passed over. */
const struct kernel *isa_kernel(const struct isa *isa, enum format_id format);
