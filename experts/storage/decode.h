/* decode.h - each quantized storage type's bit layout, undone. Reached through storage_types. */
#pragma once

#include "experts/storage/stored.h"

storage_decoder decode_q8_0, decode_q4_0, decode_q4_1, decode_q5_0, decode_q5_1;
storage_decoder decode_q4_k, decode_q5_k, decode_q6_k, decode_mxfp4;

/* Bare codes: one to a byte, or two with the low nibble first. */
storage_decoder decode_bytes, decode_nibbles;
