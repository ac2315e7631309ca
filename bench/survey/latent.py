"""The survey of a block whose experts work in a latent space. `moed bench` would time only those
experts, so this goes through a daemon, and the limit counts only the matrix products."""

import json
from collections.abc import Iterator

from peers.daemon import serving

from .bodies import safetensors_request
from .case import Case, Row, Setup, batch_row
from .interfaces import batches, time_requests
from .layers import TOKENS
from .limits import measure_rates
from .wire import Wire

D_MODEL, D_LATENT, D_HIDDEN, D_SHARED, EXPERTS, TOP_K = 4096, 1024, 2688, 5376, 128, 22
CONFIG = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "E",
    "hidden_size": D_MODEL,
    "moe_latent_size": D_LATENT,
    "moe_intermediate_size": D_HIDDEN,
    "moe_shared_expert_intermediate_size": D_SHARED,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
}


def forward(setup: Setup) -> Iterator[Row]:
    path = setup.scratch / "config.json"
    path.write_text(json.dumps(CONFIG))
    with serving(setup.build / "moed", str(path), "--random-weights", "--weights=q4") as port:
        wire = Wire(port)
        for count in TOKENS:
            requests = [safetensors_request("F32", x, "forward") for x in batches(port, count)]
            ms, _ = time_requests(wire, requests, setup.seconds)
            rates = measure_rates(setup, "q4_0")
            limit = rates.product_ms(2 * D_LATENT * D_HIDDEN, count, EXPERTS, TOP_K)
            limit += rates.product_ms(2 * D_MODEL * (D_LATENT + D_SHARED), count)
            yield batch_row("nemotron_h q4", count, ms, limit, "products")


CASES = [Case("Family: latent experts", forward)]
