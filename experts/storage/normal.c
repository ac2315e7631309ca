#include "experts/storage/normal.h"

_Static_assert(STEP *PANEL_ROWS <= NORMAL_RUN, "one run must fill a step");

PER_CPU void normal_step(uint64_t seed, size_t top, size_t left, float deviation, struct step *step)
{
    const float *run = normal_run(seed, top, left);

    for (size_t c = 0; c < STEP; c++, run += PANEL_ROWS)
        EACH_ROW (r)
            step->floats[c][r] = deviation * run[r];
}
