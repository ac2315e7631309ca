/* streams.h - clients that walk through the layers, as an engine does when it generates text.
 *
 * A lap takes some tokens through every layer under test, with a pause of --think-ms after each.
 * Here P is a call with a prompt's tokens, and t a call with one token:
 *
 *     stream    P P P P   t t t t   t t t t  ...  P P P P
 *              |       |         |         |       ^ the next prompt, after --reply-tokens
 *              | first | between | between |
 *              | token | tokens  | tokens  |
 *
 *     prefill   P P P P   P P P P   P P P P  ...
 *
 * Each lap of a stream generates a token, and so does the lap of its prompt.
 */
#pragma once

#include "load/run.h"

/* Runs so many streams, and the --prefills beside them, for --duration seconds. The streams start
 * at random layers, and evenly spread over the tokens of their replies. A request that is refused
 * or fails is sent again after a pause, as a real client's would be.
 *
 * The rates cover those seconds alone. But each stream then finishes its lap, so that the slowest
 * tokens are timed too, and goes on if none of its tokens has been timed yet.
 *
 * It fails as run_test does. Call tally_release afterwards, whatever the result. */
MUST_CHECK enum status run_streams(struct traffic *traffic, unsigned streams, struct tally *tally,
                                   struct error *err);
