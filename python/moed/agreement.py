"""Checks that a daemon's layers compute what the client's config asks of its blocks.

A fingerprint covers weights, not settings such as norm_topk_prob, and each family has its own
names for those. So the settings are compared by what they do: the same random tokens go through
the daemon and through transformers' own block.
"""

import copy
from contextlib import suppress
from typing import Any

import torch

from .checkpoint import Checkpoint
from .client import Client, Routing
from .errors import CheckpointMismatch
from .reference import OwnExperts, Reference, Unreadable
from .remote import block_names, find_decoder, has_own_experts

TOKENS = 64
NEAR_TIES = 4  # this many tokens may route differently, since rounding can decide a near tie
WEIGHT_TOLERANCE = 2e-3

# The relative error of an expert's outputs that rounding can explain, by the daemon's format.
OUTPUT_TOLERANCES = {"f32": 5e-3, "bf16": 0.03, "f16": 0.03, "q8_0": 0.08}
COARSE_TOLERANCE = 0.5

# moed applies these settings even in families where transformers ignores them, so a difference
# that they explain is no mismatch.
NORMALIZERS = ("norm_topk_prob", "route_norm")
SCORE_FUNCTIONS = ("scoring_func", "score_func", "moe_router_activation_func")
SWIGLU_PREFIX = "swiglu_"


def make_tokens(width: int, count: int = TOKENS) -> torch.Tensor:
    """Random normal tokens, the same on every call."""
    return torch.randn(count, width, generator=torch.Generator().manual_seed(0))


def by_expert(routing: Routing[torch.Tensor], experts: int) -> torch.Tensor:
    """[tokens][experts] of weights, with 0 for an expert that was not chosen."""
    table = torch.zeros(len(routing.experts), experts)
    return table.scatter(1, routing.experts.long(), routing.weights.float())


def is_normalized(weights: torch.Tensor) -> bool:
    """Whether every token's weights have the same sum, as they do if the router normalizes them."""
    sums = weights.sum(1)
    return bool(sums.std() < 1e-4 * sums.mean())


def count_disagreements(ours: torch.Tensor, theirs: torch.Tensor) -> int:
    """The number of tokens whose rows differ by more than the tolerance, in two by_expert
    tables."""
    return int(((ours - theirs).norm(dim=1) > WEIGHT_TOLERANCE * ours.norm(dim=1)).sum())


class Comparison:
    """Compares one layer of the daemon with transformers' block. entry is the daemon's description
    of the layer, and config is the text model's. Each check raises CheckpointMismatch."""

    def __init__(
        self, client: Client, entry: dict[str, Any], block: Any, config: Any, checkpoint: Checkpoint
    ) -> None:
        self._client, self._entry, self._config = client, entry, config
        self._reference = Reference(block, checkpoint.blocks(entry["index"])[0])
        self.top_k = 1
        if not self._reference.is_dense:
            self.top_k = self._reference.route(make_tokens(config.hidden_size, 1)).experts.shape[1]
        if self.top_k > entry["max_top_k"]:
            raise self._mismatch(f"gives a token at most {entry['max_top_k']} experts", self.top_k)

    def check_overrides(self, saved: Any) -> None:
        """Refuses a setting that the block reads and that differs from saved, the folder's config.
        The number of experts for a token may differ, because a request can carry it."""
        names = self._config.attribute_map
        top_k = names.get("num_experts_per_tok", "num_experts_per_tok")
        for key in sorted(self._reference.settings):
            given, stored = getattr(self._config, key, None), getattr(saved, key, None)
            if given != stored and names.get(key, key) != top_k:
                raise CheckpointMismatch(
                    f"{key}={given!r} cannot reach the blocks that run in moed; the checkpoint "
                    f"has {stored!r}. Set it in config.json, for the server and the client alike"
                )

    def check_experts(self, exactly: bool) -> None:
        """Compares the numbers of experts. Unless exactly is set, they need only agree on whether
        the layer is dense, since a pruned release has fewer experts than the original."""
        ours, theirs = self._reference.experts, self._entry["experts"]
        if ours != theirs and (exactly or 1 in (ours, theirs)):
            raise self._mismatch(f"has {theirs} experts", ours)

    def check_routing(self) -> None:
        """Compares the experts and weights that the two routers give the same random tokens."""
        if self._reference.is_dense or self._has_ignored_routing():
            return
        with suppress(Unreadable):
            self._reference.load_router()
            tokens = make_tokens(self._config.hidden_size)
            inputs = {"tokens": tokens}
            if self._entry.get("router_input") == "token_ids":
                inputs["token_ids"] = torch.arange(TOKENS)[:, None] % self._config.vocab_size
            elif self._entry.get("router_input") == "router_tokens":
                inputs["router_tokens"] = tokens
            reply = self._call(f"route?top_k={self.top_k}", **inputs)
            theirs = by_expert(Routing(reply["experts"], reply["weights"]), self._entry["experts"])
            ours = by_expert(self._reference.route(tokens), self._entry["experts"])
            for key in set(NORMALIZERS) - self._reference.settings:
                wanted = getattr(self._config, key, None)
                if wanted is None or is_normalized(ours) == wanted:
                    continue
                if is_normalized(theirs) != wanted:
                    raise self._mismatch(f"routes with {key}={not wanted}", wanted)
                ours *= theirs.sum(1, keepdim=True) / ours.sum(1, keepdim=True)
            if (count := count_disagreements(ours, theirs)) > NEAR_TIES:
                raise self._disagreement(
                    f"routes {count} of {TOKENS} test tokens",
                    "norm_topk_prob, a scaling factor or the groups",
                )

    def check_activation(self) -> None:
        """Compares the two outputs of expert 0, on small random tokens and on large ones."""
        ignored = set(vars(self._config)) - self._reference.settings
        if any(key.startswith(SWIGLU_PREFIX) for key in ignored):
            return
        format_name = self._entry["format"].removesuffix("-plain")
        tolerance = OUTPUT_TOLERANCES.get(format_name, COARSE_TOLERANCE)
        with suppress(Unreadable):
            width = getattr(self._config, "moe_latent_size", None) or self._config.hidden_size
            size = self._reference.load_expert() * width**0.5
            # Activations differ most on inputs near 1, and clamps show only on larger ones.
            for deviation in (1, 8):
                tokens = make_tokens(width) * deviation / (size or 1)
                ours, theirs = self._reference.run_expert(tokens), self._run_expert(tokens)
                if (ours - theirs).norm() > tolerance * ours.norm():
                    raise self._disagreement("computes an expert", "hidden_act or swiglu_limit")

    def _has_ignored_routing(self) -> bool:
        """Whether the config has groups or a score function that transformers' block lacks."""
        groups = getattr(self._config, "n_group", None) or 1
        if groups > 1 and "n_group" not in self._reference.settings:
            return True
        scores = filter(None, (getattr(self._config, key, None) for key in SCORE_FUNCTIONS))
        is_read = self._reference.settings.intersection(SCORE_FUNCTIONS)
        return not is_read and any(name not in self._reference.source for name in scores)

    def _run_expert(self, tokens: torch.Tensor) -> torch.Tensor:
        """The outputs of the daemon's expert 0."""
        experts = torch.zeros(len(tokens), 1, dtype=torch.int32)
        outputs: torch.Tensor = self._call("experts", tokens=tokens, experts=experts)["outputs"]
        return outputs[:, 0]

    def _call(self, verb: str, **inputs: torch.Tensor) -> dict[str, Any]:
        """Posts tensors to a call of this layer, such as route, and returns the reply's."""
        path = f"/v1/layers/{self._entry['index']}/{verb}"
        arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
        reply = self._client._call(path, arrays, self._entry.get("etag"))
        return {name: torch.from_numpy(array) for name, array in reply.items()}

    def _mismatch(self, fact: str, wanted: int) -> CheckpointMismatch:
        return CheckpointMismatch(
            f"layer {self._entry['index']} at {self._client.url} {fact}, but the model's config "
            f"asks for {wanted}"
        )

    def _disagreement(self, deed: str, examples: str) -> CheckpointMismatch:
        return CheckpointMismatch(
            f"layer {self._entry['index']} at {self._client.url} has the model's weights, but "
            f"{deed} otherwise than transformers does with the model's config. Compare the two "
            f"config.json files for a setting such as {examples}, or pass verify=False to accept "
            "the server's"
        )


def check(
    client: Client,
    entries: list[dict[str, Any]],
    base: Any,
    config: Any,
    saved: Any,
    checkpoint: Checkpoint,
    verify: bool,
) -> list[int]:
    """Compares each layer in entries with the model's block, and returns each block's top_k.

    base is the model's class, and saved is its config as the folder has it. Without verify, the
    daemon may have other weights, so no tokens are compared.
    """
    config = copy.deepcopy(config)
    config._experts_implementation = config._attn_implementation = "eager"
    with torch.device("meta"):
        layers = find_decoder(base(config).eval()).layers
    text, saved_text = config.get_text_config(), saved.get_text_config()
    # One layer's activation will do, since an expert may take 200 MB. A thin folder has the first.
    first = min((entry["index"] for entry in entries), default=None)
    top_ks: list[int] = []
    for entry in entries:
        index = entry["index"]
        names = block_names(layers[index]) if index < len(layers) else []
        if not names:
            raise CheckpointMismatch(f"{client.url} serves layer {index}, which the model lacks")
        with torch.device("cpu"), torch.no_grad():
            layer = layers[index]
            block = OwnExperts(layer) if has_own_experts(layer) else getattr(layer, names[0])
            comparison = Comparison(client, entry, block, text, checkpoint)
            comparison.check_overrides(saved_text)
            comparison.check_experts(verify)
            if verify:
                comparison.check_routing()
            if verify and index == first:
                comparison.check_activation()
        top_ks.append(comparison.top_k)
    return top_ks
