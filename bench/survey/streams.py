"""The survey of streams that walk through a daemon's layers, as moed-load sends them.

The limit is the matrix products alone, with all the streams' tokens in one batch. moed-load runs on
the daemon's cores, and its time counts against the daemon.
"""

import json
from collections.abc import Iterator
from typing import Any

from peers.engines import output_of

from .case import Case, Row, Setup
from .interfaces import daemon
from .layers import OLMOE
from .limits import Rates, measure_rates

LAYERS, PREFILL_TOKENS = 4, 1400
FEWEST_SECONDS = 1  # for streams to fall into step, and a prefill to end a few times


def load(setup: Setup, port: int, *options: str) -> Any:
    duration = f"--duration={max(FEWEST_SECONDS, 5 * setup.seconds)}"
    command = setup.build / "moed-load", f"127.0.0.1:{port}", duration, "--json", *options
    return json.loads(output_of(*command))


def pass_ms(rates: Rates, tokens: int) -> float:
    """The limit for so many tokens to pass through all the layers."""
    d_model, d_hidden, experts, top_k = OLMOE
    return LAYERS * rates.product_ms(3 * d_model * d_hidden, tokens, experts, top_k)


def decoding(setup: Setup) -> Iterator[Row]:
    with daemon(setup, "olmoe-1b-7b", {}, f"0-{LAYERS - 1}") as port:
        for count in 1, 5, 24, 96:
            ms = 1e3 / load(setup, port, f"--streams={count}")["user_tokens_per_second"]
            limit = pass_ms(measure_rates(setup, "q4_0"), count)
            yield Row(f"olmoe-1b-7b, {count} streams", ms, limit, "products", size=count)


def beside_prefill(setup: Setup) -> Iterator[Row]:
    """One second, beside the limit for all the work that was done in it."""
    with daemon(setup, "olmoe-1b-7b", {}, f"0-{LAYERS - 1}") as port:
        for count in 1, 24:
            options = f"--streams={count}", "--prefills=1", f"--prefill-tokens={PREFILL_TOKENS}"
            report, rates = load(setup, port, *options), measure_rates(setup, "q4_0")
            prefills = report["prefill_tokens_per_second"] / PREFILL_TOKENS
            limit = report["user_tokens_per_second"] * pass_ms(rates, count)
            limit += prefills * pass_ms(rates, PREFILL_TOKENS)
            yield Row(f"olmoe-1b-7b, {count} streams and a prefill", 1e3, limit, "products")


CASES = [Case("Streams: decoding", decoding), Case("Streams: beside a prefill", beside_prefill)]
