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

/* How a kernel wants its inputs: in blocks, each holding one step of one token. */
enum operand {
    OPERAND_F32,
    OPERAND_BF16,
    OPERAND_I8,
    OPERAND_I8_PAIRED, /* see x86/zen4.c */
    OPERAND_I8_NARROW, /* see dot_narrow.h */
    OPERAND_COUNT,
};

/* A paired block's first half keeps within this, which leaves room to add a 4-bit weight. */
enum { PAIRED_REACH = 120 };

/* A correction cancels the offset of unsigned weights. It is -128 times a sum of codes; but in a
 * narrow block it is two 16-bit halves, -8 times the sums of each quad's first and last two. */
struct i8_block {
    int8_t codes[STEP];
    float scale;
    float total; /* scale * the sum of the codes, to multiply a weight's min */
    int32_t correction;
    union {
        int32_t first_correction;  /* for the first half of the codes */
        int32_t paired_correction; /* in a paired block */
    };
};

static ALWAYS_INLINE size_t operand_bytes(enum operand operand)
{
    if (operand == OPERAND_F32)
        return STEP * sizeof(float);
    return operand == OPERAND_BF16 ? STEP * sizeof(uint16_t) : sizeof(struct i8_block);
}

/* How far ahead of its reads a kernel prefetches. */
enum { PREFETCH_BYTES = 8192 };

/* So many tokens' sums stay in the L1 cache while the steps go by. */
enum { TILE_TOKENS = 128 };

/* sums[tokens][PANEL_ROWS] += weights * x, over some steps of a panel. */
struct tile {
    const uint8_t *weights, *end; /* weights is the start of a group */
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
    /* gate is NULL for an ungated expert. The result replaces up. */
    void (*activate)(const struct moed_activation *activation, const float *gate, float *up,
                     size_t count);
    void (*encode)(enum operand operand, const float *values, size_t count, void *blocks);

    /* Adds parts, [panels][count][PANEL_ROWS], to the rows of totals, [][panels][PANEL_ROWS], that
     * the pairs' tokens name; times the pairs' weights, if weighted. */
    void (*merge)(float *totals, const float *parts, size_t panels, const struct pair *pairs,
                  size_t count, bool weighted);

    /* Copies any number of floats, and tells whether all are finite. They are read in runs of
     * PANEL_ROWS, which begin from_pitch floats apart. to may be from, or NULL to copy nothing. */
    bool (*copy_finite)(float *to, const float *from, size_t count, size_t from_pitch);
};

struct isa {
    const char *name;
    const struct isa *base; /* a lesser set, with the kernels that this one leaves out */
    struct kernel kernels[FORMAT_COUNT]; /* its own: look one up with isa_kernel */
    const struct block_ops *ops;
};

const struct kernel *isa_kernel(const struct isa *isa, enum format_id format);
