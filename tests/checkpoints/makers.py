"""Tiny real runs that save checkpoints. Each returns what it measured live.

That is `{step: {name: (weights before the step, weights after it)}}` for the trained tensors.
"""

import math
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

VOCABULARY, LENGTH = 32, 8


class Watch:
    """Keeps the trained weights before and after each step."""

    def __init__(self, model, rename=lambda name: name):
        self.model, self.rename, self.live = model, rename, {}

    def weights(self):
        return {
            self.rename(name): parameter.detach().float().numpy().copy()
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }

    def before(self, *_):
        self.held = self.weights()

    def after(self, *_):
        now = self.weights()
        self.live[len(self.live) + 1] = {name: (self.held[name], now[name]) for name in now}

    def hook(self, optimizer):
        optimizer.register_step_pre_hook(self.before)
        optimizer.register_step_post_hook(self.after)
        return optimizer


class TinyLM(nn.Module):
    """Tied embeddings, same-shaped layers, and a buffer that looks like a parameter."""

    def __init__(self, width=16, layers=3, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.wte = nn.Embedding(VOCABULARY, width)
        self.register_buffer("wave", torch.randn(LENGTH, width) / 50)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.Tanh())
            for _ in range(layers)
        )
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)
        self.lm_head.weight = self.wte.weight
        nn.init.normal_(self.wte.weight, std=0.2)

    def forward(self, tokens):
        x = self.wte(tokens) + self.wave
        for block in self.blocks:
            x = x + block(x)
        targets = (tokens * 7 + 3) % VOCABULARY
        return nn.functional.cross_entropy(self.lm_head(x).flatten(0, 1), targets.flatten())


def batch(size=4):
    return torch.randint(VOCABULARY, (size, LENGTH))


def matrices_first(model, decay=0.1):
    parameters = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]


def dict_run(
    folder,
    optimizer=lambda model: torch.optim.AdamW(model.parameters(), 1e-3),
    scheduler=None,
    *,
    model=None,
    steps=30,
    every=10,
    epoch=1,
    save_scheduler=True,
    save_first=False,
):
    """A script's own loop. The scheduler steps every `epoch` steps, before or after the save."""
    model = model or TinyLM()
    watch = Watch(model)
    optimizer = watch.hook(optimizer(model))
    scheduler = scheduler and scheduler(optimizer)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(batch()).backward()
        optimizer.step()
        ticks = scheduler and step % epoch == 0
        if ticks and not save_first:
            scheduler.step()
        if step % every == 0:
            contents = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            if scheduler and save_scheduler:
                contents["scheduler"] = scheduler.state_dict()
            if epoch > 1:
                contents["epoch"] = step // epoch
            torch.save(contents | {"step": step}, Path(folder) / f"step_{step}.pt")
        if ticks and save_first:
            scheduler.step()
    return watch.live


def nanogpt_run(folder, *, steps=40, every=10, warmup=12, old_warmup=False):
    """As nanoGPT does it: set the rate, save, and only then step."""
    config = {"learning_rate": 1e-3, "min_lr": 1e-4, "warmup_iters": warmup, "decay_lr": True}
    config |= {"lr_decay_iters": steps, "max_iters": steps}
    model = TinyLM()
    watch = Watch(model)
    optimizer = watch.hook(torch.optim.AdamW(matrices_first(model), betas=(0.9, 0.95)))
    Path(folder).mkdir(parents=True, exist_ok=True)
    for i in range(steps + 1):
        ramp = i / warmup if old_warmup else (i + 1) / (warmup + 1)
        wave = (1 + math.cos(math.pi * (i - warmup) / (steps - warmup))) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * ramp if i < warmup else 1e-4 + 9e-4 * wave
        if i and i % every == 0:
            contents = {
                "model": {f"_orig_mod.{k}": v for k, v in model.state_dict().items()},
                "optimizer": optimizer.state_dict(),
                "iter_num": i,
                "best_val_loss": torch.tensor(3.0),
                "config": config,
            }
            torch.save(contents, Path(folder) / f"ckpt_{i}.pt")
        optimizer.zero_grad()
        model(batch()).backward()
        optimizer.step()
    return watch.live


def hf_model(kind, **settings):
    """A tiny "gpt2", "llama", "gpt_neox", "opt" or "mixtral" with random weights."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": VOCABULARY, "max_position_embeddings": LENGTH}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    if kind == "opt":
        sizes |= {"ffn_dim": 16, "word_embed_proj_dim": 16}
    elif kind != "gpt2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def trainer_run(folder, model, *, rename=lambda name: name, shard=None, **arguments):
    """The real Trainer. `rename` gives a parameter's saved name; `shard` is a size: "20KB"."""
    import transformers

    watch = Watch(model, rename)

    class Callback(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            watch.before()

        def on_optimizer_step(self, *_, **__):
            watch.after()

    if shard:
        save = model.save_pretrained
        model.save_pretrained = lambda *args, **kw: save(*args, **kw | {"max_shard_size": shard})
    settings = {"max_steps": 12, "save_steps": 4, "logging_steps": 3, "warmup_steps": 5}
    settings |= {"learning_rate": 1e-3, "lr_scheduler_type": "cosine", "weight_decay": 0.1}
    settings |= {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    data = [{"input_ids": row, "labels": row} for row in batch(64)]
    args = transformers.TrainingArguments(str(folder), **settings | arguments)
    transformers.Trainer(model, args, train_dataset=data, callbacks=[Callback()]).train()
    return watch.live


def lightning_run(folder, scheduler=None, *, interval="step", every=4, steps=18, hparams=None):
    """The real Lightning, with six steps to an epoch. It saves last.ckpt too."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = TinyLM()
            self.save_hyperparameters(hparams or {})

        def training_step(self, tokens):
            return self.net(tokens)

        def configure_optimizers(self):
            optimizer = watch.hook(torch.optim.AdamW(matrices_first(self), 1e-3))
            if scheduler is None:
                return optimizer
            return [optimizer], [{"scheduler": scheduler(optimizer), "interval": interval}]

    module = Module()
    watch = Watch(module)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, every_n_train_steps=every, save_top_k=-1, save_last=True
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_steps=steps, accelerator="cpu", callbacks=[saver], **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(batch(24), batch_size=4))
    return watch.live


def dcp_run(folder, ranks=2):
    """FSDP2 on `ranks` processes, into folder/named, folder/flat and folder/numbered."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    workers = [
        subprocess.Popen([sys.executable, __file__, folder, str(rank), str(ranks)], env=environment)
        for rank in range(ranks)
    ]
    try:
        assert [worker.wait(300) for worker in workers] == [0] * ranks
    finally:
        for worker in workers:
            worker.kill()
    return torch.load(folder / "live.data", weights_only=False)


def _dcp_rank(folder, rank, ranks):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    store = f"file://{folder}/rendezvous"
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    model = fully_shard(TinyLM(width=15), mesh=init_device_mesh("cpu", (ranks,)))
    optimizer = torch.optim.AdamW(matrices_first(model), 1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    watch = Watch(model)
    watch.weights = lambda: {
        name: p.full_tensor().detach().numpy().copy() for name, p in model.named_parameters()
    }
    torch.manual_seed(rank)
    for step in range(1, 9):
        optimizer.zero_grad()
        model(batch()).backward()
        watch.before()
        optimizer.step()
        watch.after()
        scheduler.step()
        if step % 4 == 0:
            weights, named = get_state_dict(model, optimizer)
            options = StateDictOptions(flatten_optimizer_state_dict=True)
            flat = get_state_dict(model, optimizer, options=options)[1]
            forms = {
                "named": {"model": weights, "optimizer": named},
                "flat": {**weights, "optimizer": flat, "train_state": {"step": torch.tensor(step)}},
                "numbered": {"model": weights, "optimizer": optimizer.state_dict()},
            }
            for form, contents in forms.items():
                contents["scheduler"] = scheduler.state_dict()
                dcp.save(contents, checkpoint_id=f"{folder}/{form}/step-{step}")
    if rank == 0:
        torch.save(watch.live, f"{folder}/live.data")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _dcp_rank(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
