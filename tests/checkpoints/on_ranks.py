"""Runs on several processes that save checkpoints. `makers.ranks_run` starts them."""

import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from tests.checkpoints.makers import TinyLM, Watch, batch, hf_model, matrices_first


def fsdp(folder):
    """Train under FSDP, and save each checkpoint format into a folder of its own."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(TinyLM(width=15), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(matrices_first(model), 1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    watch = Watch(model)
    watch.weights = lambda: {
        name: p.full_tensor().detach().numpy().copy() for name, p in model.named_parameters()
    }
    torch.manual_seed(dist.get_rank())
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
            for form in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
                _as_trainer(
                    Path(folder, form, f"checkpoint-{step}"), form, model, optimizer, scheduler
                )
    return watch.live


def _as_trainer(folder, form, model, optimizer, scheduler):
    """Trainer refuses FSDP on a CPU, so its calls to Accelerate are made here."""
    import accelerate
    from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
    from transformers import TrainerState

    accelerator = accelerate.Accelerator(cpu=True)
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=form)
    folder.mkdir(parents=True, exist_ok=True)
    save_fsdp_model(plugin, accelerator, model, folder)
    save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)
    if not dist.get_rank():
        torch.save(scheduler.state_dict(), folder / "scheduler.pt")
        state = TrainerState(global_step=scheduler.last_epoch, max_steps=8)
        state.save_to_json(folder / "trainer_state.json")


def _log_master_weights(model):
    from deepspeed.utils import safe_get_full_fp32_param as master

    watch = Watch(model)
    watch.weights = lambda: {
        n: master(p).detach().numpy().copy() for n, p in model.named_parameters()
    }
    return watch


def zero_engine(folder):
    """Train in bf16 under ZeRO stage 3, with sub-groups."""
    import deepspeed

    model = TinyLM()
    model.wave = model.wave.bfloat16()
    zero = {"stage": 3, "sub_group_size": 200, "stage3_param_persistence_threshold": 0}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": True},
        "zero_optimization": zero,
    }
    optimizer = torch.optim.AdamW(matrices_first(model), 1e-3)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    watch = _log_master_weights(model)
    for step in range(1, 9):
        engine.backward(engine(batch()))
        watch.before()
        engine.step()
        watch.after()
        if step % 4 == 0:
            engine.save_checkpoint(f"{folder}/run")
    return watch.live


def zero_trainer(folder, stage):
    import transformers

    model = hf_model("llama")
    watch = _log_master_weights(model)

    class Callback(transformers.TrainerCallback):
        on_step_begin = staticmethod(lambda *_, **__: watch.before())
        on_step_end = staticmethod(lambda *_, **__: watch.after())

    zero = {
        "stage": stage,
        "sub_group_size": 1000,
        "stage3_gather_16bit_weights_on_model_save": True,
    }
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero}
    settings = {"max_steps": 8, "save_steps": 4, "learning_rate": 1e-3, "weight_decay": 0.1}
    settings |= {"report_to": [], "disable_tqdm": True, "ddp_backend": "gloo"}
    args = transformers.TrainingArguments(f"{folder}/run", deepspeed=config, **settings)
    data = [{"input_ids": row, "labels": row} for row in batch(64)]
    transformers.Trainer(model, args, train_dataset=data, callbacks=[Callback()]).train()
    return watch.live


RUNS = {"fsdp": fsdp, "zero-engine": zero_engine}
RUNS |= {f"zero-trainer-{stage}": partial(zero_trainer, stage=stage) for stage in (2, 3)}

if __name__ == "__main__":
    folder, kind = sys.argv[1:]
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
    live = RUNS[kind](folder)
    if rank == 0:
        torch.save(live, f"{folder}/live.data")
    dist.destroy_process_group()
