/* merge.h - a batch's last phase: the experts' down matrices, and each token's weighted sum. */
#pragma once

#include "experts/run/batch.h"

/* Turns the workspace's hidden values into the spans' y. Call it inside a job of the team. */
void merge_experts(struct batch *batch);
