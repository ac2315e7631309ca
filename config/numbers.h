/* numbers.h - the value of an option that takes a list, such as --tokens 1,8,64. */
#pragma once

enum { MAX_NUMBERS = 32 };

struct numbers {
    unsigned values[MAX_NUMBERS], count, largest;
};
