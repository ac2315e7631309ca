/* types.h - the types in which files store weights: one table, with a decoder for each. */
#pragma once

#include "experts/storage/step.h"

/* A row of the table. Only the types that other code singles out have a name here. */
enum storage {
    /* GGUF's types have the numbers that they have in its files. */
    STORAGE_F32 = 0,
    STORAGE_F16 = 1,
    STORAGE_I32 = 26, /* this and the next only hold indexes, and have no decoder */
    STORAGE_I64 = 27,
    STORAGE_BF16 = 30,
    STORAGE_E4M3 = 43, /* in safetensors, it has scales in another tensor */
    GGUF_TYPES = 64,

    /* Codes with their scales in another tensor, as in safetensors. Low nibble first. */
    STORAGE_E2M1 = GGUF_TYPES,
    STORAGE_NVFP4_CODES, /* E2M1 too, but under an E4M3 scale for every 16 */
    STORAGE_INT4,        /* stands for code - 8, or code - zero point */
    STORAGE_UINT8,       /* stands for code - 128, or code - zero point */
    STORAGE_INT8,        /* in two's complement */
    STORAGE_E8M0,        /* a scale: 2^(byte - 127) */

    STORAGE_COUNT,
};

/* Decodes step s of a run: some whole blocks of each of 32 rows, whose 32-bit words have been
 * transposed into planes. A run's steps are decoded in order, into the same struct. */
typedef void storage_decoder(plane *run, size_t s, struct step *step);

struct storage_type {
    const char *name;                   /* as files spell it */
    unsigned block_values, block_bytes; /* a row is whole blocks; 0 if moed does not read them */
    enum format_id format;              /* the packed format that has the same codes */
    storage_decoder *decode;
};

extern const struct storage_type storage_types[STORAGE_COUNT];

/* Finds a GGUF type by its name. Returns STORAGE_COUNT if moed cannot read it. */
enum storage storage_named(const char *name);

/* The bytes that so many consecutive values take, with the last block counted whole. */
static inline size_t storage_bytes(enum storage type, size_t values)
{
    return divide_up(values, storage_types[type].block_values) * storage_types[type].block_bytes;
}
