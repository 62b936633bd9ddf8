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
    """Run a plain loop. The scheduler steps every `epoch` steps, before or after the save."""
    model = model or TinyLM()
    watch = Watch(model)
    optimizer = watch.hook(optimizer(model))
    scheduler = scheduler(optimizer) if scheduler else None
    Path(folder).mkdir(parents=True, exist_ok=True)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(batch()).backward()
        optimizer.step()
        ticks = scheduler is not None and step % epoch == 0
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
    """Train as nanoGPT does: set the learning rate, save, and only then step."""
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


def trainer_run(
    folder, model, *, rename=lambda name: name, shard=None, stop=None, resume=None, **arguments
):
    """Train with the real Trainer.

    `rename` gives a parameter's saved name, and `shard` is a size such as "20KB". The run ends
    early at the step `stop`, and starts from the checkpoint `resume`.
    """
    import transformers

    watch = Watch(model, rename)

    class Callback(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            watch.before()

        def on_optimizer_step(self, *_, **__):
            watch.after()

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == stop

    if shard:
        save = model.save_pretrained
        model.save_pretrained = lambda *args, **kw: save(*args, **kw | {"max_shard_size": shard})
    settings = {"max_steps": 12, "save_steps": 4, "logging_steps": 3, "warmup_steps": 5}
    settings |= {"learning_rate": 1e-3, "lr_scheduler_type": "cosine", "weight_decay": 0.1}
    settings |= {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    data = [{"input_ids": row, "labels": row} for row in batch(64)]
    args = transformers.TrainingArguments(str(folder), **settings | arguments)
    transformers.Trainer(model, args, train_dataset=data, callbacks=[Callback()]).train(
        str(resume) if resume else None
    )
    return watch.live


def lightning_run(folder, scheduler=None, *, interval="step", every=4, steps=18, hparams=None):
    """Train with the real Lightning, with six steps in an epoch. It saves last.ckpt too."""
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


def ranks_run(folder, kind, ranks=2):
    """Start one of the runs in on_ranks.py, on `ranks` processes."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    environment |= {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "DS_ACCELERATOR": "cpu",
    }
    command = [sys.executable, "-m", "tests.checkpoints.on_ranks", folder, kind]
    workers = [
        subprocess.Popen(
            command,
            env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            cwd=Path(__file__).parents[2],
        )
        for rank in range(ranks)
    ]
    try:
        assert [worker.wait(300) for worker in workers] == [0] * ranks
    finally:
        for worker in workers:
            worker.kill()
    return torch.load(folder / "live.data", weights_only=False)
