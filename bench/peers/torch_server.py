"""The PyTorch block behind FastAPI, with as much of moed's API as moed-load needs.

It takes a worker's arguments and then a port, and prints "ready" once loaded.
"""

import socket
import sys

import torch
import uvicorn
from fastapi import FastAPI, Request, Response
from safetensors.torch import load as decode
from safetensors.torch import save as encode

from .torch_layer import load
from .worker import Arguments, time_runs

arguments = Arguments.parse()
app = FastAPI()


def draw() -> torch.Tensor:
    return torch.randn(1, arguments.d_model, dtype=torch.bfloat16)


variants, _ = load(arguments)
layer = min(variants.values(), key=lambda variant: min(time_runs(variant, draw, 0.3)))


@app.get("/v1/model")
def describe_model() -> dict[str, object]:
    sizes = {"d_model": arguments.d_model, "max_request_tokens": 1 << 16}
    return {"name": "torch", "servable_layers": [0], **sizes}


@app.get("/v1/layers/0")
def describe_layer() -> dict[str, int]:
    sizes = {"d_model": arguments.d_model, "experts": arguments.experts, "top_k": arguments.top_k}
    return {"index": 0, **sizes}


# In the event loop, requests take turns. In FastAPI's pool, each would start a team of threads.
@app.post("/v1/layers/0/forward")
async def forward(request: Request) -> Response:
    x = decode(await request.body())["tokens"]
    y = layer(x.to(torch.bfloat16)).to(x.dtype)
    # moed-load expects the routing, which the block keeps to itself; any will do.
    experts = torch.arange(arguments.top_k, dtype=torch.int32).repeat(len(x), 1)
    reply = {"outputs": y, "experts": experts, "weights": experts.float()}
    return Response(encode(reply), media_type="application/x-safetensors")


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[9])), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print("ready", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
