/* remote.h - runs experts in the daemon at MOED_URL. Nothing here knows of ggml.
 *
 * Every call is for certain weights. The daemon's description of a layer shows that it has them,
 * and the description's ETag goes with each request, so a daemon that has been restarted with other
 * weights is found out at once.
 */
#pragma once

#include "base/error.h"
#include "experts/moed.h"

/* A connection. It serves one thread at a time. */
struct remote;

/* Allocates a remote for MOED_URL, without connecting yet. Call remote_close afterwards, whatever
 * the result. */
MUST_CHECK enum status remote_open(struct remote **remote, struct error *err);

/* Closes the connection, and frees the remote. NULL is ignored. */
void remote_close(struct remote *remote);

/* Checks that the daemon's matrices for a layer have these fingerprints, of which those that are 0
 * are skipped; a mismatch is ERR_INVALID. It fetches the layer's description unless that is known,
 * and does not wait: a daemon that is away is ERR_BUSY, and one without that layer
 * ERR_NOT_FOUND. */
MUST_CHECK enum status remote_check(struct remote *remote, unsigned layer,
                                    const uint64_t matrices[MOED_PROJECTION_COUNT],
                                    struct error *err);

struct remote_job {
    unsigned layer;

    /* MOED_PROJECT reads only the matrix of the span's projection. */
    struct moed_fingerprints fingerprints[MOED_PROJECTION_COUNT];

    /* MOED_EXPERTS with an activation, or MOED_PROJECT. y may not overlap an input. */
    struct moed_span span;
    size_t inputs, outputs; /* the floats in a row of x, and in a row of y */
    size_t y_pitch;         /* floats from one row of y to the next */

    int threads; /* in the caller's OpenMP team, which sleeps while the daemon works */
};

/* Runs a job at the daemon, and writes its outputs to the span's y. Takes as many requests as the
 * daemon's limits need, and waits up to MOED_WAIT seconds for a daemon that is away or busy.
 * Returns ERR_CANCELLED if the daemon has the matrices but would apply other scales or biases;
 * single projections, which apply none, can still run then. */
MUST_CHECK enum status remote_run(struct remote *remote, const struct remote_job *job,
                                  struct error *err);
