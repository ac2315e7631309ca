/* gguf_pieces.h - recognizes a GGUF file that was cut by bytes, to fit a limit on uploads.
 *
 * Unlike the parts of a split GGUF, the pieces are not GGUF files, and `cat` must join them. They
 * have names such as NAME.gguf.part1of2, NAME.gguf-split-a, NAME.gguf.001 and NAME.gguf.aa.
 */
#pragma once

#include "experts/checkpoint/listing.h"

/* If path is named like a piece, the length of the joined file's path, which is the start of path
 * up to the end of ".gguf". Otherwise 0. */
size_t gguf_joined_length(const char *path);

/* Fails if path's folder has pieces of one file. The message gives the command that joins them, or
 * says that some are missing. path is one of those pieces, or the file that they would make.
 * Succeeds if there is no piece, or only one whose name announces no others. */
MUST_CHECK enum status gguf_refuse_pieces(struct arena *arena, const char *path, struct error *err);
