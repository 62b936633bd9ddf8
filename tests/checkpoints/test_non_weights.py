"""Averages, optimizer state, and quantized codes and scales never count as weights."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from tests.checkpoints.makers import TinyLM, Watch, batch, dict_run, matrices_first
from tests.checkpoints.oracle import assert_rebuilt
from ulpfreeze import InputError, Schedule, predict, preflight
from ulpfreeze.checkpoints.run import open_run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def weights(tmp_path):
    """Three state dicts, by step, and what `predict` gives for them."""
    dict_run(tmp_path / "run")
    steps = {s: torch.load(tmp_path / "run" / f"step_{s}.pt")["model"] for s in (10, 20, 30)}
    for step, state in steps.items():
        del state["lm_head.weight"], state["wave"]
        torch.save(state, tmp_path / "run" / f"step_{step}.pt")
    return steps, predict(tmp_path / "run")["bf16"].frozen_share.tolist()


@pytest.mark.parametrize(
    "beside",
    [
        "model_ema.{}",
        "ema.module.{}",  # timm's
        "ema_model.{}",  # ema-pytorch's
        "swa_model.module.{}",  # torch's AveragedModel
        "optimizer.state.{}.exp_avg",
        "state.{}.momentum_buffer",
    ],
)
def test_other_tensors_in_the_same_dict(tmp_path, weights, beside):
    for step, state in weights[0].items():
        both = {f"model.{n}": t for n, t in state.items()}
        both |= {beside.format(n): t * 0.99 for n, t in weights[0][10].items()}
        save_file(both, tmp_path / f"step_{step}.safetensors")
    prediction = predict(sorted(tmp_path.glob("*.safetensors")))
    assert prediction["bf16"].frozen_share.tolist() == weights[1]
    assert set(prediction.left_out) == {beside.format(name) for name in weights[0][10]}


@pytest.mark.parametrize(
    "name", ["ema_step_{}.pt", "step_{}_ema.pt", "step_{}-EMA.pt", "swa-{}.pt"]
)
def test_an_average_in_a_file_of_its_own(tmp_path, weights, name):
    for step, state in weights[0].items():
        torch.save({n: t * 0.99 for n, t in state.items()}, tmp_path / "run" / name.format(step))
    prediction = predict(tmp_path / "run")
    assert prediction["bf16"].frozen_share.tolist() == weights[1]
    assert any(name.format(10) in note for note in prediction.notes)


def megatron(folder, steps, key):
    for step, state in steps.items():
        entries = {name: t.bfloat16() for name, t in state.items()}
        for what, factor in (("param", 1), ("exp_avg", 1e-3), ("exp_avg_sq", 1e-6)):
            entries |= {key.format(name=n, what=what): t * factor for n, t in state.items()}
        dcp.save(entries, checkpoint_id=folder / f"iter_{step:07}", no_dist=True)
        marker = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
        (folder / f"iter_{step:07}" / "metadata.json").write_text(json.dumps(marker))
    return folder


@pytest.mark.parametrize("prefix", ["", "chained_0."])
def test_megatrons_named_master_weights_are_read(tmp_path, weights, prefix):
    folder = megatron(tmp_path / "m", weights[0], prefix + "optimizer.state.{what}.{name}")
    assert predict(folder)["bf16"].frozen_share.tolist() == weights[1]


def test_megatrons_other_forms_are_refused(tmp_path, weights):
    buckets = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.{name}.{what}"
    with pytest.raises(InputError, match="does not store its fp32 master weights by name"):
        predict(megatron(tmp_path / "m", weights[0], buckets))
    (tmp_path / "old" / "iter_0001000" / "mp_rank_00").mkdir(parents=True)
    torch.save({}, tmp_path / "old" / "iter_0001000" / "mp_rank_00" / "model_optim_rng.pt")
    with pytest.raises(InputError, match="iter_0001000 is a Megatron checkpoint"):
        predict(tmp_path / "old")


@pytest.mark.parametrize("config", [True, False])
@pytest.mark.parametrize(
    ("codes", "dtype", "scales"),
    [
        ("weight", torch.float8_e4m3fn, "weight_scale_inv"),  # DeepSeek's
        ("weight", torch.int8, "weight_scale"),  # compressed-tensors'
        ("qweight", torch.int32, "scales"),  # GPTQ's
        ("weight", torch.uint8, "weight.absmax"),  # bitsandbytes'
    ],
)
def test_a_quantized_model_is_refused(tmp_path, codes, dtype, scales, config):
    tensors = {
        f"proj.{codes}": (torch.rand(16, 16) * 99).to(dtype),
        f"proj.{scales}": torch.rand(4),
    }
    save_file(tensors | {"norm.weight": torch.ones(16)}, tmp_path / "model.safetensors")
    settings = {"quantization_config": {"quant_method": "any"}} if config else {}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="is a quantized model"):
        preflight(tmp_path, Schedule(1e-3, 100))


@pytest.mark.parametrize("groups", [1, 2])
def test_flattened_dcp_of_an_optimizer_with_names(tmp_path, groups):
    model = TinyLM()
    names, watch = {p: name for name, p in model.named_parameters()}, Watch(model)
    parts = matrices_first(model) if groups == 2 else [{"params": list(names)}]
    named = [part | {"params": [(names[p], p) for p in part["params"]]} for part in parts]
    optimizer = watch.hook(torch.optim.AdamW(named, 1e-3))
    for step in range(1, 9):
        optimizer.zero_grad()
        model(batch()).backward()
        optimizer.step()
        if step % 4 == 0:
            options = StateDictOptions(flatten_optimizer_state_dict=True)
            state, flat = get_state_dict(model, optimizer, options=options)
            contents = {"model": state, "optimizer": flat}
            dcp.save(contents, checkpoint_id=tmp_path / f"step-{step}", no_dist=True)
    assert_rebuilt(open_run([tmp_path]), watch.live)
