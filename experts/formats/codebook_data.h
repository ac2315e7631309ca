/* codebook_data.h - the levels that define GGUF's IQ types. codebook_data.py writes this file.
 *
 * They come from gguf.quants in llama.cpp's gguf package (MIT licence, copyright the ggml authors):
 * IQ4_NL.kvalues, and each other type's grid. codebook.h describes the forms that they have here.
 */
#pragma once

// clang-format off
#define IQ4_LEVELS(X) \
    X(-127) X(-104) X(-83) X(-65) X(-49) X(-35) X(-22) X(-10) X(1) X(13) X(25) X(38) X(53) X(69) \
    X(89) X(113)

#define IQ2_XXS_LEVELS(X) \
    X(8) X(25) X(43) X(0) X(0) X(0) X(0) X(0) X(-8) X(-25) X(-43) X(0) X(0) X(0) X(0) X(0)

#define IQ2_XS_LEVELS(X) \
    X(8) X(25) X(43) X(0) X(0) X(0) X(0) X(0) X(-8) X(-25) X(-43) X(0) X(0) X(0) X(0) X(0)

#define IQ2_S_LEVELS(X) \
    X(8) X(25) X(43) X(0) X(0) X(0) X(0) X(0) X(-8) X(-25) X(-43) X(0) X(0) X(0) X(0) X(0)

#define IQ3_XXS_LEVELS(X) \
    X(4) X(12) X(20) X(28) X(36) X(44) X(52) X(62) X(-4) X(-12) X(-20) X(-28) X(-36) X(-44) X(-52) \
    X(-62)

#define IQ3_S_LEVELS(X) \
    X(1) X(3) X(5) X(7) X(9) X(11) X(13) X(15) X(-1) X(-3) X(-5) X(-7) X(-9) X(-11) X(-13) X(-15)
