/* gguf_pieces.h - a GGUF file that was cut by bytes, to pass a limit on the size of uploads.
 *
 * Unlike the parts of a split GGUF, the pieces are not GGUF files, and `cat` must join them. They
 * have names such as NAME.gguf.part1of2, NAME.gguf-split-a, NAME.gguf.001 and NAME.gguf.aa.
 */
#pragma once

#include "experts/checkpoint/listing.h"

/* If path is named like a piece, the length of its start up to the end of ".gguf". Otherwise 0. */
size_t gguf_joined_length(const char *path);

/* Fails, with the command that joins them, if there are pieces of the file that path is named
 * after. path is one of the pieces, or the file that they would make. */
MUST_CHECK enum status gguf_refuse_pieces(struct arena *arena, const char *path, struct error *err);
