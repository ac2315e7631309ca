"""Times a trained model in plain transformers, and with its experts in moed on the same cores.

Each row has a process of its own, and the rows take turns, so that they meet the same noise. It
needs the package in python/, with torch and transformers.
"""

import argparse
import math
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import moed
from peers.daemon import serving

QUESTION = "Why is the sky blue?"


class Clock:
    """A streamer for generate, which notes when each token is written."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def tokens_per_second(self) -> float:
        written = self.times[1:]  # the first is the prompt
        return (len(written) - 1) / (written[-1] - written[0])


@cache
def load(folder: str, url: str | None, text: Path, tokens: int) -> tuple[Any, Any, Any]:
    """The model, its tokenizer, and the start of the text."""
    import torch
    import transformers

    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if url:
        model = moed.from_pretrained(folder, url, dtype="bfloat16")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    page = tokenizer(" ".join(text.read_text().split()), return_tensors="pt").input_ids[:, :tokens]
    model(page, logits_to_keep=1)  # brings mapped weights into memory
    return model, tokenizer, page


def run_round(args: argparse.Namespace, url: str | None) -> tuple[float, float, str]:
    """The rates of decoding and of prefill, and the text written."""
    model, tokenizer, page = load(args.model, url, args.text, args.tokens)
    start = time.perf_counter()
    model(page, logits_to_keep=1)
    prefill = page.shape[1] / (time.perf_counter() - start)

    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    clock = Clock()
    written = model.generate(**chat, max_new_tokens=args.write, do_sample=False, streamer=clock)
    answer = tokenizer.decode(written[0, chat.input_ids.shape[1] :])
    return clock.tokens_per_second(), prefill, answer


def conclude(args: argparse.Namespace, url: str | None) -> tuple[float, float]:
    """The peak memory so far in MiB, and the text's perplexity."""
    model, _, page = load(args.model, url, args.text, args.tokens)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return peak, math.exp(model(page, labels=page).loss)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the folder of a chat model")
    parser.add_argument("text", type=Path, help="a file of prose, for prefill and perplexity")
    parser.add_argument("--weights", nargs="+", default=["plain", "stored", "q8", "q4"])
    parser.add_argument("--tokens", type=int, default=512, help="of the text")
    parser.add_argument("--write", type=int, default=32, help="tokens to generate")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--moed", default="build/moed")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    with ExitStack() as stack:
        rows = []
        for weights in args.weights:
            url = None
            if weights != "plain":
                serve = [args.moed, args.model, f"--weights={weights}"]
                url = f"http://127.0.0.1:{stack.enter_context(serving(*serve))}"
            process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            rows.append((stack.enter_context(process), url))
        rounds = [
            [process.submit(run_round, args, url).result() for process, url in rows]
            for _ in range(args.rounds)
        ]

        print("| experts | decoding, tokens/s | prefill, tokens/s | peak MiB | perplexity | text |")
        print("|---|--:|--:|--:|--:|---|")
        for i, (process, url) in enumerate(rows):
            decoding, prefill, answers = zip(*(results[i] for results in rounds), strict=True)
            peak, perplexity = process.submit(conclude, args, url).result()
            print(
                f"| {args.weights[i]} | {median(decoding):.1f} | {median(prefill):.0f} "
                f"| {peak:.0f} | {perplexity:.3f} | {answers[0]!r} |"
            )


if __name__ == "__main__":
    main()
