"""A worker that runs transformers' own Mixtral block, in bf16."""

from functools import partial

import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from .worker import Arguments, Layer, answer, fill_normal, one_expert

IMPLEMENTATIONS = ("eager", "grouped_mm")


def load(arguments: Arguments) -> tuple[dict[str, Layer], Layer]:
    """One block, under each of transformers' implementations of its experts, and its reference."""
    torch.set_num_threads(arguments.threads)
    torch.set_default_dtype(torch.bfloat16)
    config = MixtralConfig(
        hidden_size=arguments.d_model,
        intermediate_size=arguments.d_hidden,
        num_local_experts=arguments.experts,
        num_experts_per_tok=arguments.top_k,
    )
    block = MixtralSparseMoeBlock(config).eval().requires_grad_(False)
    for weights in block.parameters():
        fill_normal(weights)

    @torch.inference_mode()
    def run(implementation: str, x: torch.Tensor) -> torch.Tensor:
        config._experts_implementation = implementation
        return block(x[None])[0]

    gate, up = block.experts.gate_up_proj[0].chunk(2)
    variants: dict[str, Layer] = {name: partial(run, name) for name in IMPLEMENTATIONS}
    return variants, one_expert(gate, up, block.experts.down_proj[0])


if __name__ == "__main__":
    arguments = Arguments.parse()
    answer(*load(arguments), arguments, torch.bfloat16)
