"""A plain training loop, with the optimizer and the launcher that its arguments name."""

import argparse
import hashlib
import os
import random

import numpy as np
import torch
import torch.distributed as dist
from home_made import HomeMade
from shadow import Shadow, loss_of, network, whole


def build(name, parameters, lr):
    if hasattr(torch.optim, name):
        return getattr(torch.optim, name)(
            parameters, lr, **{"momentum": 0.9} if name == "SGD" else {}
        )
    return HomeMade(parameters, lr, name)


def main(args):
    model, accelerator = network(getattr(torch, args.dtype)), None
    if args.launcher in ("ddp", "fsdp"):
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo")
        torch.manual_seed(dist.get_rank())
        model = (
            fully_shard(model)
            if args.launcher == "fsdp"
            else torch.nn.parallel.DistributedDataParallel(model)
        )
    stepped = list(model.parameters())
    if args.outer_master:
        stepped = [p.detach().float().requires_grad_() for p in stepped]
    optimizer = build(args.optimizer, stepped, args.lr)
    shadow = Shadow(optimizer)

    def factor(done):
        return min((done + 1) / args.warmup, 1)

    scheduler = None if args.by_hand else torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    if args.launcher == "accelerate":
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

    for step in range(args.steps):
        if step == args.cast_at:
            model.bfloat16()
        if args.by_hand:
            optimizer.param_groups[0]["lr"] = args.lr * factor(step)
        model.zero_grad()
        loss_of(model).backward()
        pairs = list(zip(stepped, model.parameters(), strict=True)) if args.outer_master else []
        for master, p in pairs:
            master.grad = p.grad.float()
        optimizer.step()
        for master, p in pairs:
            p.data.copy_(master)
        if args.round_after:
            for p in model.parameters():
                p.data.copy_(p.bfloat16())
        if scheduler:
            scheduler.step()
    shadow.write()
    weights = b"".join(whole(p).numpy().tobytes() for p in model.parameters())
    if os.environ.get("RANK", "0") == "0":
        print(
            hashlib.sha256(weights).hexdigest(), torch.rand(()), np.random.rand(), random.random()
        )
    if dist.is_initialized():
        dist.destroy_process_group()


parser = argparse.ArgumentParser()
for flag, default in {
    "dtype": "bfloat16",
    "optimizer": "AdamW",
    "launcher": "",
    "lr": 3e-5,
}.items():
    parser.add_argument(f"--{flag}", type=type(default), default=default)
for flag, default in {"steps": 80, "warmup": 1, "cast-at": -1}.items():
    parser.add_argument(f"--{flag}", type=int, default=default)
for flag in ("by-hand", "outer-master", "round-after"):
    parser.add_argument(f"--{flag}", action="store_true")
random.seed(0)
np.random.seed(0)
main(parser.parse_args())
