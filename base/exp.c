#include "base/exp.h"

const float exp_lowest = -88, exp_highest = 89;
