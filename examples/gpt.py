"""A small GPT on Python's own documentation: FSDP2, compiled blocks, checkpointing and bfloat16.

    torchrun --nproc-per-node 2 examples/gpt.py --out out/gpt

It uses GPUs if there are any, and CPU ranks otherwise.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import layerscope

WIDTH, HEADS, DEPTH, CONTEXT, BATCH = 64, 4, 4, 64, 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.act, self.down = (
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH),
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        attended = functional.scaled_dot_product_attention(
            *heads.permute(2, 0, 3, 1, 4), is_causal=True
        )
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(self.act(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.bytes(tokens) + self.positions(torch.arange(CONTEXT, device=tokens.device))
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(self.norm(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/gpt"))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--every", type=int, default=1)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    text = torch.tensor(list("\n".join(topics.values()).encode()), device=device)

    torch.manual_seed(0)
    model = GPT().to(device)
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for block in model.blocks:
        block.compile()
        fully_shard(block, mesh=mesh, mp_policy=precision)
    fully_shard(model, mesh=mesh, mp_policy=precision)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)

    kinds = ["activation", "gradient", "weight", "weight_gradient", "update"]
    torch.manual_seed(dist.get_rank())
    with layerscope.watch(
        model, kinds=kinds, every=options.every, optimizer=optimizer, path=options.out
    ) as monitor:
        for step in range(options.steps):
            starts = torch.randint(len(text) - CONTEXT, (BATCH, 1), device=device)
            window = text[starts + torch.arange(CONTEXT + 1, device=device)]
            logits = model(window[:, :-1]).float()
            loss = functional.cross_entropy(logits.flatten(0, 1), window[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.step()
            if step % 20 == 0 and dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.3f}", flush=True)

    history = monitor.gather()  # every rank calls it
    if dist.get_rank() == 0:
        print(history)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
