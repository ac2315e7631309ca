/* part.h - what model_plan leaves for model_load: the weights as one flat list. */
#pragma once

#include "experts/load/model.h"

/* One matrix or one vector. */
struct part {
    const struct stored *from;
    struct matrix *matrix;
    const float **vector; /* where there is no matrix */
    size_t offset;        /* in the model's memory */

    /* The same projection of all a layer's routed experts has one leader: the first expert's. */
    struct part *leader;
    float largest_scale; /* in a leader: of all that quantizing chose */
};
