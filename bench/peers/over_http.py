"""Times a layer through HTTP, with moed-load as the client, in interleaved rounds."""

import json
import sys
from collections import defaultdict
from contextlib import closing
from statistics import geometric_mean, median
from typing import Any

from .daemon import free_port, serving
from .engines import Settings, Worker, moed_options, output_of, time_moed, torch_peer
from .report import markdown, significant
from .workload import Workload

CLIENTS = 64


def load(
    port: int,
    seconds: float,
    tokens: int = 1,
    clients: int = 1,
    body: str = "safetensors",
    *,
    settings: Settings,
) -> Any:
    options = f"--duration {seconds} --tokens {tokens} --concurrency {clients} --format {body}"
    url = f"http://127.0.0.1:{port}"
    return json.loads(output_of(settings.build / "moed-load", url, *options.split(), "--json"))


def time_requests(
    model: list[str], port: int, workload: Workload, settings: Settings
) -> tuple[list[list[str]], list[float]]:
    """A row for each batch size, and for each the speed through HTTP over PyTorch's in process."""
    times: dict[tuple[int, str], list[float]] = defaultdict(list)
    with closing(Worker(torch_peer(settings), workload, settings)) as torch:
        for turn in range(settings.rounds):
            print(*workload, f"round {turn + 1} of {settings.rounds}", file=sys.stderr)
            for result in time_moed(model, settings)["results"]:
                tokens = result["tokens"]
                times[tokens, "process"].append(result["ms"])
                seconds = max(settings.seconds, 3.5 * result["ms"] / 1e3)
                for body in "safetensors", "json":
                    report = load(port, seconds, tokens, body=body, settings=settings)
                    times[tokens, body].append(report["latency_ms"]["p50"])
            for tokens in settings.tokens:
                times[tokens, "torch"].append(min(torch.milliseconds(tokens).values()))

    rows, speedups = [], []
    for tokens in settings.tokens:
        ms = [median(times[tokens, way]) for way in ("process", "safetensors", "json", "torch")]
        process, binary, text, peer = ms
        ratios = binary / process, text / binary, peer / binary
        rows.append(
            [workload.shape_name, str(tokens), *map(significant, ms), *(f"{r:.2f}" for r in ratios)]
        )
        speedups.append(peer / binary)
    return rows, speedups


def time_clients(port: int, workload: Workload, settings: Settings) -> list[str]:
    torch_port = free_port()
    ways = (port, 1), (port, CLIENTS), (torch_port, CLIENTS)
    with closing(Worker(torch_peer(settings, "torch_server"), workload, settings, torch_port)):
        rounds = [
            [
                load(at, 6 * settings.seconds, clients=clients, settings=settings)[
                    "tokens_per_second"
                ]
                for at, clients in ways
            ]
            for _ in range(settings.rounds)
        ]
    one, many, peer = map(median, zip(*rounds, strict=True))
    return [
        workload.shape_name,
        *map(significant, (one, many, peer)),
        f"{many / one:.2f}",
        f"{many / peer:.2f}",
    ]


def measure(workloads: list[Workload], settings: Settings) -> str:
    requests, speedups, clients = [], [], []
    for workload in workloads:
        model = workload.write_model(settings.scratch)
        with serving(settings.build / "moed", *model, *moed_options(settings)) as port:
            rows, ratios = time_requests(model, port, workload, settings)
            requests += rows
            speedups += ratios
            clients.append(time_clients(port, workload, settings))

    ways = ["In process", "safetensors", "JSON", "torch in process"]
    ratios_heading = ["safetensors / in process", "JSON / safetensors", "torch / safetensors"]
    mean = ["Geometric mean", *[""] * 7, f"{geometric_mean(speedups):.2f}"]
    crowd = ["1 client", f"{CLIENTS} clients", f"torch behind FastAPI, {CLIENTS} clients"]
    return "\n\n".join(
        [
            "Milliseconds for one request in bf16, and their ratios:",
            markdown(["Shape", "Tokens", *ways, *ratios_heading], [*requests, mean], 1),
            "Tokens a second, at one token a request:",
            markdown(["Shape", *crowd, "Over 1 client", "Over torch"], clients, 1),
        ]
    )
