"""Times moed beside its peers. Run it as: make bench GGML=DIR IK=DIR ARGS="OPTION..."

GGML and IK are CMake build folders of ggml (or llama.cpp) and of ik_llama.cpp, configured for this
CPU with -DBUILD_SHARED_LIBS=ON. With --isa avx2, give builds that stop at AVX2.

By default it times bf16, q8 and q4 on the Qwen3 and Mixtral shapes, and then six types of GGUF file
that people download. With --shapes or --formats, it times only each shape in each format.
"""

import argparse
import json
import os
import platform
import re
from pathlib import Path
from tempfile import TemporaryDirectory

from . import chart, in_process, over_http, report
from .engines import Peer, Settings, ggml_peer, onnx_peer, torch_peer
from .workload import FORMATS, LOW_BITS, PLAIN_FORMATS, SHAPES, Workload, is_known

PEERS = ["ik", "ggml", "torch", "onnx"]

MAIN_SHAPES = ["qwen3-30b-a3b", "mixtral-8x7b"]

# The types of the GGUF files that people download. A slash parts gate and up's type from down's.
DOWNLOADED = [
    Workload("gpt-oss-20b", "mxfp4"),
    *(
        Workload("qwen3-30b-a3b", f)
        for f in ("q4_k_m", "iq4_xs", "iq3_s/iq3_xxs", "iq2_xs/iq3_xxs", "iq2_xxs/q2_k")
    ),
]

# Shapes that the kernels were not tuned on.
UNTUNED = [Workload(s, f) for s in ("deepseek-v2-lite", "granite-1b") for f in PLAIN_FORMATS]

LOW_BIT = [Workload(shape, f) for shape in ("qwen3-30b-a3b", "deepseek-v2-lite") for f in LOW_BITS]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "make bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument

    def add_list(
        flag: str, default: str | None, *patterns: str, convert: type = str, unset: str = "as above"
    ) -> None:
        def items(text: str) -> list[object]:
            for item in text.split(","):
                if not re.fullmatch("|".join(patterns), item):
                    raise argparse.ArgumentTypeError(f"{item} is none of: {', '.join(patterns)}")
            return list(map(convert, text.split(",")))

        add(
            flag,
            type=items,
            default=default,
            metavar="LIST",
            help=f"of {', '.join(patterns)} (default: {default or unset})",
        )

    add_list("--shapes", None, *SHAPES, r"\d+x\d+x\d+x\d+")
    add_list("--formats", None, *FORMATS)
    add_list("--tokens", "1,8,64,512", r"[1-9]\d*", convert=int)
    add_list("--peers", None, *PEERS, unset="all at hand")
    add("--untuned", action="store_true", help="shapes that moed was not tuned on")
    add("--low-bit", action="store_true", help="GGUF's low-bit types, on two shapes")
    add("--same-experts", action="store_true", help="send all of a batch to the same experts")
    add("--http", action="store_true", help="time bf16 through HTTP, beside PyTorch")
    add("--rounds", type=int, default=3, metavar="N", help="(default: 3)")
    add("--seconds", type=float, default=0.2, metavar="S", help="for each timing (default: 0.2)")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    add("--isa", default="auto", metavar="NAME", help="moed's; avx2 holds PyTorch to it too")
    add("--ggml", type=Path, metavar="DIR")
    add("--ik", type=Path, metavar="DIR")
    add("--build", type=Path, default=Path("build"), metavar="DIR", help="where moed is")
    add("--output", type=Path, metavar="STEM", help="of the .json and .svg (default: BUILD/peers)")
    add("--redraw", action="store_true", help="time nothing: report on the saved .json again")
    return parser.parse_args()


def choose_peers(options: argparse.Namespace, settings: Settings) -> list[Peer]:
    peers = []
    for name in options.peers or PEERS:
        if name == "torch":
            peers.append(torch_peer(settings))
        elif name == "onnx" and settings.isa == "auto":
            peers.append(onnx_peer())
        elif name == "onnx":
            print("Leaving out onnx, which cannot be held to an instruction set.")
        elif build := getattr(options, name):
            peers.append(ggml_peer(name, build, settings))
        else:
            print(f"Leaving out {name}: give its CMake build folder as {name.upper()}=DIR.")
    return peers


def describe_machine(settings: Settings) -> str:
    cpu = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    parts = [cpu[1] if cpu else platform.machine(), f"{settings.threads} threads"]
    parts += [settings.isa] * (settings.isa != "auto") + ["same experts"] * settings.same_experts
    return ", ".join(parts)


def can_write(workload: Workload) -> bool:
    if is_known(workload.format.gate_up):
        return True
    print(f"Leaving out {workload.format_name}: put llama.cpp 1.0's gguf-py on PYTHONPATH.")
    return False


def choose_workloads(options: argparse.Namespace) -> list[Workload]:
    if options.untuned or options.low_bit:
        return UNTUNED if options.untuned else LOW_BIT
    shapes, formats = options.shapes or MAIN_SHAPES, options.formats or PLAIN_FORMATS
    chosen = [Workload(shape, weights) for shape in shapes for weights in formats]
    return chosen if options.shapes or options.formats else chosen + DOWNLOADED


def measure(options: argparse.Namespace, settings: Settings) -> dict[str, object]:
    peers = choose_peers(options, settings)
    workloads = [
        w
        for w in choose_workloads(options)
        if any(w.format_name in p.formats for p in peers) and can_write(w)
    ]
    if not workloads:
        raise SystemExit("None of these peers runs any of these formats.")
    cells = [
        cell for workload in workloads for cell in in_process.measure(workload, peers, settings)
    ]
    return {
        "machine": describe_machine(settings),
        "peers": {peer.name: peer.version for peer in peers},
        "cells": [cell._asdict() for cell in cells],
    }


def present(saved: Path) -> None:
    results = json.loads(saved.read_text())
    cells = [report.Cell(**cell) for cell in results["cells"]]
    picture = saved.with_suffix(".svg")
    picture.write_text(chart.draw(cells, results["machine"]), "utf-8")
    print(f"\n{results['machine']}. Each ratio is a peer's time over moed's.\n")
    print(report.table(cells), end="\n\n")
    for name, version in results["peers"].items():
        print(f"{name}: {version}")
    print(f"Wrote {saved} and {picture}.")


def main() -> None:
    options = parse_options()
    saved = Path(f"{options.output or options.build / 'peers'}.json")
    with TemporaryDirectory(dir=options.build) as scratch:
        names = "tokens", "rounds", "seconds", "threads", "isa", "same_experts"
        settings = Settings(options.build, Path(scratch), *(getattr(options, n) for n in names))
        if options.http:
            shapes = options.shapes or MAIN_SHAPES
            tables = over_http.measure([Workload(s, "bf16") for s in shapes], settings)
            print(f"\n{describe_machine(settings)}; {torch_peer(settings).version}.\n\n{tables}")
            return
        if not options.redraw:
            saved.write_text(json.dumps(measure(options, settings), indent=1))
    present(saved)


main()
