"""Trains a small language model with FSDP2, on the source of Python's argparse module.

    torchrun --standalone --nproc-per-node 2 examples/training/fsdp2.py

It takes one GPU per process, or the CPU where there is none.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import justgoal_kernels as jg

HEAD_DIM = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = jg.nn.RMSNorm(width), jg.nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.gate_up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        q, k = jg.rope(q, k, cos, sin, rotary_dim=HEAD_DIM)
        x = x + self.out(jg.attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(jg.swiglu(*self.gate_up(self.mlp_norm(x)).chunk(2, -1)))


class Model(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(256, width), nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.head = jg.nn.RMSNorm(width), nn.Linear(width, 256, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        x = self.embedding(tokens[:, :-1])
        rates = 10000 ** -torch.arange(0, 1, 2 / HEAD_DIM, device=x.device)
        angles = torch.arange(x.size(1), device=x.device)[:, None] * rates
        cos, sin = angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        # The head belongs to the outermost FSDP group, so its weight is whole here.
        return jg.linear_cross_entropy(self.norm(x), self.head.weight, tokens[:, 1:])


def shard(model: Model, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def batches(steps: int, size: int, length: int) -> Iterator[Tensor]:
    """Each rank draws its own."""
    text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(steps):
        yield text[torch.randint(len(text) - length, (size, 1), generator=generator) + torch.arange(length + 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small language model with FSDP2.")
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")
    if gpu := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if gpu else "gloo")
    mesh = init_device_mesh("cuda" if gpu else "cpu", (dist.get_world_size(),))

    torch.manual_seed(0)  # every rank must build the same model
    model = Model(width=512, layers=4) if gpu else Model(width=128, layers=2)
    shard(model, mesh, torch.bfloat16 if gpu else torch.float32)
    optimizer = jg.optim.AdamW(model.parameters(), lr=2e-3, max_grad_norm=1.0)  # the norm is that of all shards
    for step, tokens in enumerate(batches(steps, size=8, length=512 if gpu else 64), 1):
        loss = model(tokens.to(mesh.device_type))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step % 10 == 0 or step in (1, steps)):
            print(f"step {step}: loss {loss.item():.3f}, gradient norm {optimizer.grad_norm:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
