"""ZeRO's files: laid out by hand, and written by DeepSpeed itself where it is installed."""

import importlib.util

import pytest
import torch
from torch.optim import lr_scheduler

from tests.checkpoints.makers import TinyLM, dict_run, ranks_run
from tests.checkpoints.oracle import assert_rebuilt
from ulpfreeze.checkpoints.run import open_run
from ulpfreeze.errors import InputError


def as_zero(source, folder, stage, ranks=3, per_group=99):
    """Save a training dict as DeepSpeed 0.20 does.

    Under stage 2 each rank gets one stretch of the group. Under stage 3 it gets a share of each
    tensor, and the group is cut into sub-groups, here of `per_group` tensors.
    """
    saved = torch.load(source)
    shapes = [(name, p.shape) for name, p in TinyLM().named_parameters()]
    cuts = [slice(at, at + per_group) for at in range(0, len(shapes), per_group)]
    state = list(saved["optimizer"]["state"].values())

    def slices(tensors):
        parts = [t.flatten() for t in tensors]
        parts = parts if stage == 3 else [torch.cat(parts)]
        padded = [torch.nn.functional.pad(part, (0, -len(part) % ranks)) for part in parts]
        return torch.cat([part.view(ranks, -1) for part in padded], dim=1)

    folder.mkdir(parents=True)
    model = {"param_shapes": [dict(shapes[cut]) for cut in cuts], "buffer_names": ["wave"]}
    model |= {"global_steps": saved["step"], "lr_scheduler": saved["scheduler"]}
    torch.save(model, folder / "mp_rank_00_model_states.pt")
    for rank in range(ranks):
        moments = [
            {k: slices(s[k] for s in state[cut])[rank] for k in ("exp_avg", "exp_avg_sq")}
            | {"step": torch.tensor(float(saved["step"]))}
            for cut in cuts
        ]
        group = saved["optimizer"]["param_groups"][0] | {"params": list(range(len(cuts)))}
        inner = {"state": dict(enumerate(moments)), "param_groups": [group]}
        masters = [slices(saved["model"][name] for name, _ in shapes[cut])[rank] for cut in cuts]
        by_stage = {"single_partition_of_fp32_groups": masters, "base_optimizer_state": inner}
        if stage == 3:
            by_stage = {"fp32_flat_groups": masters, "optimizer_state_dict": inner}
        torch.save(
            {"optimizer_state_dict": by_stage | {"zero_stage": stage, "partition_count": ranks}},
            folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt",
        )


@pytest.mark.parametrize(("stage", "per_group"), [(2, 99), (3, 99), (3, 4)])
def test_deepspeed_master_weights_are_read(tmp_path, stage, per_group):
    live = dict_run(tmp_path, scheduler=lambda o: lr_scheduler.CosineAnnealingLR(o, 30))
    for step in (10, 30):
        as_zero(
            tmp_path / f"step_{step}.pt",
            tmp_path / "zero" / f"global_step{step}",
            stage,
            3,
            per_group,
        )
    assert_rebuilt(open_run([tmp_path / "zero"]), live)
    next((tmp_path / "zero" / "global_step10").glob("*rank_1*")).unlink()
    with pytest.raises(InputError, match="global_step10 lacks some ranks"):
        open_run([tmp_path / "zero"])


def test_deepspeed_master_weights_are_preferred_to_trainers_bf16_weights(tmp_path):
    live = dict_run(tmp_path, scheduler=lambda o: lr_scheduler.CosineAnnealingLR(o, 30), steps=10)
    folder = tmp_path / "run" / "checkpoint-10"
    as_zero(tmp_path / "step_10.pt", folder / "global_step10", 2)
    torch.save(TinyLM().bfloat16().state_dict(), folder / "pytorch_model.bin")
    (folder / "latest").write_text("global_step10")
    (folder / "trainer_state.json").write_text('{"global_step": 10, "max_steps": 30}')
    for path in (folder, folder.parent):
        assert_rebuilt(open_run([path]), live)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed and ninja")
@pytest.mark.parametrize("kind", ["zero-engine", "zero-trainer-2", "zero-trainer-3"])
def test_files_that_deepspeed_wrote(tmp_path, kind):
    live = ranks_run(tmp_path, kind)
    run = open_run([tmp_path / "run"])
    assert [checkpoint.step for checkpoint in run.checkpoints] == [4, 8]
    assert_rebuilt(run, live)
