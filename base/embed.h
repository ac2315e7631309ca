/* embed.h - puts a file of the source tree into the binary. */
#pragma once

/* At file scope, defines `const char name[]` as the file's bytes and a final NUL. path counts from
 * the repository's root, and the Makefile must list it as a prerequisite of the object. */
#define EMBED(name, path)                                                                    \
    __asm__(".pushsection .rodata\n" #name ":\n.incbin \"" path "\"\n.byte 0\n.popsection"); \
    extern const char(name)[] __attribute__((visibility("hidden")))
