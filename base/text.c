#include "base/text.h"

#include <stdint.h>
#include <stdio.h>

#include "base/compiler.h"

const char *next_word(const char *words)
{
    const char *space = strchr(words, ' ');
    return space ? space + 1 : NULL;
}

bool is_among(const char *word, const char *words)
{
    for (; words; words = next_word(words))
        if (strcspn(words, " ") == strlen(word) && strncmp(words, word, strlen(word)) == 0)
            return true;
    return false;
}

/* The length of the UTF-8 character at text, or 0 if it is invalid, a control character or a line
 * break. */
static size_t printable_length(const unsigned char *text)
{
    static const uint32_t least[] = {[2] = 0xa0, [3] = 0x800, [4] = 0x10000};

    if (text[0] < 0xc0 || text[0] > 0xf4)
        return text[0] >= ' ' && text[0] <= '~';

    size_t length = 2 + (text[0] >= 0xe0) + (text[0] >= 0xf0);
    uint32_t code = text[0] & 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3f);
    }
    bool surrogate = code >= 0xd800 && code <= 0xdfff, separator = code == 0x2028 || code == 0x2029;
    return code < least[length] || code > 0x10ffff || surrogate || separator ? 0 : length;
}

void make_printable(char *text)
{
    while (*text) {
        size_t length = printable_length((const unsigned char *)text);
        if (length)
            text += length;
        else
            *text++ = '?';
    }
}

struct size_text size_text(size_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    struct size_text size;
    double value = (double)bytes;
    size_t unit = 0;

    for (; value >= 1024 && unit + 1 < COUNT_OF(units); unit++)
        value /= 1024;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit > 0, value, units[unit]);
    return size;
}

struct ranges layer_ranges(const unsigned *indexes, size_t count)
{
    struct ranges out = {""};
    char *at = out.text;

    for (size_t first = 0, last = 0; first < count; first = ++last) {
        if (at + sizeof ",4294967295-4294967295,..." > out.text + sizeof out.text) {
            sprintf(at, ",...");
            break;
        }
        while (last + 1 < count && indexes[last + 1] == indexes[last] + 1)
            last++;
        at += sprintf(at, "%s%u", first ? "," : "", indexes[first]);
        if (last > first)
            at += sprintf(at, "-%u", indexes[last]);
    }
    return out;
}
