import copy
import json
import os
import signal
import subprocess
import sys

import pytest
import torch
import transformers
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from tests.exports.models import nudged
from tests.setups.helpers import tiny_llama
from ulpfreeze import Export, InputError, audit, export
from ulpfreeze.cli.commands import app

pytestmark = pytest.mark.filterwarnings("ignore")


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A Llama in bf16, saved in several shards."""
    folder = tiny_llama(tmp_path_factory.mktemp("base"), "bfloat16")
    model = copy.deepcopy(load(folder))
    os.remove(f"{folder}/model.safetensors")
    model.save_pretrained(folder, max_shard_size="12kB")
    return folder


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    nudged(load(base, dtype=torch.float32)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """A GPT-2 as on the Hub: in fp32, tied, with a mask, and without the prefix `transformer.`."""
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 32, "n_layer": 2, "n_head": 2}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    folder = tmp_path_factory.mktemp("gpt2")
    model.config.save_pretrained(folder)
    mask = {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()}
    save_file(model.transformer.state_dict() | mask, folder / "model.safetensors", {"format": "pt"})
    return folder


def adapter(base, folder, config):
    torch.manual_seed(0)
    nudged(get_peft_model(load(base, dtype=torch.float32), config), 1e-3).save_pretrained(folder)
    return folder


def assert_is_the_cast(result, out, before, after, dtype=torch.bfloat16):
    written, expected, cast_base = (
        m.state_dict() for m in (load(out), after.to(dtype), before.to(dtype))
    )
    torch.testing.assert_close(written, expected, rtol=0, atol=0)
    for name, tensor in next(iter(result.values())).tensors.items():
        name = name if name in expected else f"transformer.{name}"
        assert (
            tensor.changed_share == (expected[name] != cast_base[name]).sum().item() / tensor.size
        )


@pytest.mark.parametrize(("fmt", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_a_full_model_equals_the_torch_cast_and_keeps_the_base_shards(
    base, tuned, tmp_path, fmt, dtype
):
    result = export(base, tuned, fmt, out=tmp_path / "out")
    assert_is_the_cast(result, tmp_path / "out", load(base), load(tuned), dtype)
    assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(base))
    assert sum(".safetensors" in name for name in os.listdir(base)) > 3
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True, "r": 3},
        {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.0.self_attn.q_proj": 5}},
        {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head"]},
    ],
)
def test_an_adapter_equals_the_peft_merge(base, tmp_path, options):
    folder = adapter(base, tmp_path / "lora", LoraConfig(**options))
    merged = PeftModel.from_pretrained(load(base, dtype=torch.float32), folder).merge_and_unload()
    assert_is_the_cast(
        export(base, folder, out=tmp_path / "out"), tmp_path / "out", load(base), merged
    )


def test_gpt2s_transposed_layers_prefix_and_tie(gpt2, tmp_path):
    folder = adapter(
        gpt2, tmp_path / "lora", LoraConfig(target_modules=["c_attn", "c_proj"], bias="all")
    )
    merged = PeftModel.from_pretrained(load(gpt2), folder).merge_and_unload()
    merged.save_pretrained(tmp_path / "full")
    for source in ("lora", "full"):
        result = export(gpt2, tmp_path / source, out=tmp_path / f"{source}-out")
        assert_is_the_cast(result, tmp_path / f"{source}-out", load(gpt2), copy.deepcopy(merged))


def test_stochastic_rounding_keeps_what_nearest_loses(base, tuned, tmp_path):
    result = export(base, tuned, rounding="stochastic", out=tmp_path / "out", seed=3)
    flat = [
        torch.cat([p.flatten() for p in load(f).parameters()]).double()
        for f in (base, tuned, tmp_path / "out")
    ]
    change, kept = flat[1] - flat[0], flat[2] - flat[0]
    progress, cast = (kept @ change / (change @ change)).item(), result["bf16"]
    assert cast.delivered_progress == pytest.approx(progress) == pytest.approx(1, abs=0.05)
    assert cast.noise_to_signal == pytest.approx(
        ((kept - progress * change).norm() / change.norm()).item()
    )
    assert cast.nearest.delivered_progress < 0.8 and cast.recommended == "stochastic"
    assert (
        result.to_dict()["formats"]
        == export(base, tuned, rounding="stochastic", seed=3).to_dict()["formats"]
    )
    assert export(base, tuned, "m20")["m20"].recommended == "nearest"


def test_one_tensor_that_moved_far_does_not_hide_the_others():
    torch.manual_seed(0)
    base = {name: torch.randn(64, 64).bfloat16() for name in ("embed.weight", "mlp.weight")}
    sizes = {"embed.weight": 0.1, "mlp.weight": 1e-5}
    result = export(base, {n: base[n].float() + sizes[n] * torch.randn(64, 64) for n in base})
    assert result["bf16"].nearest.delivered_progress > 0.99
    assert result["bf16"].recommended == "stochastic"
    assert "A few tensors hold most" in str(result)


def test_the_command_writes_nothing_unless_asked(base, tuned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["export", base, str(tuned), "-f", "bf16", "-f", "mxfp8", "-f", "e4m3:scaled"]
    assert CliRunner().invoke(app, command).stdout.startswith("bf16: nearest rounding keeps")
    assert "lm_head.weight" in CliRunner().invoke(app, [*command, "-v"]).stdout
    printed = CliRunner().invoke(app, [*command, "--json"]).stdout
    assert not os.listdir()
    (tmp_path / "result.json").write_text(printed)
    assert Export.load("result.json").to_dict() == json.loads(printed)


def test_mismatched_or_unsupported_models_are_refused_with_the_cause(base, tuned, gpt2, tmp_path):
    state = load_file(tuned / "model.safetensors")
    other_base = nudged(load(base, dtype=torch.float32), 0.02)
    other_base.save_pretrained(tmp_path / "other")
    cases = [
        (
            base,
            state | {"lm_head.weight": torch.randn(130, 32)},
            r"'lm_head.weight' has shape \(130",
        ),
        (base, state | {"score.weight": torch.randn(2, 32)}, "lacks score.weight"),
        (
            base,
            state | {"model.norm.weight": torch.full((32,), torch.nan)},
            "'model.norm.weight' holds NaN",
        ),
        (gpt2, tuned, "lacks h.0"),
        (base, base, "can no longer be measured"),
        (tuned, tuned, "nothing was tuned"),
        (gpt2, adapter(base, tmp_path / "a", LoraConfig()), "q_proj.*another base"),
        (tmp_path / "other", tmp_path / "a", "was trained on"),
        (base, adapter(base, tmp_path / "b", LoraConfig(use_dora=True)), "use_dora"),
        (base, adapter(base, tmp_path / "c", IA3Config()), "IA3"),
    ]
    before = set(os.listdir(tmp_path))
    for start, end, message in cases:
        with pytest.raises(InputError, match=message):
            export(start, end, out=tmp_path / "out")
    assert set(os.listdir(tmp_path)) == before


def test_nothing_is_overwritten(base, tuned, tmp_path):
    for out in (base, tuned, tuned / "config.json"):
        with pytest.raises(InputError, match="nothing is overwritten"):
            export(base, tuned, out=out)
    assert export(base, tuned, out=tmp_path).out and (tmp_path / "config.json").exists()


def test_a_full_disk_leaves_nothing(base, tuned, tmp_path):
    resource = pytest.importorskip("resource")
    export(base, tuned)  # compiled before files are limited
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        with pytest.raises(InputError, match="cannot write"):
            export(base, tuned, out=tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir(tmp_path)


def test_the_working_folder_is_written_in_place(base, tuned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(base, tuned, out=".")
    assert sorted(os.listdir()) == sorted(os.listdir(base))
    assert os.path.samefile(".", tmp_path)


def test_a_killed_exports_leftover_in_the_folder_is_named(base, tuned, tmp_path):
    (tmp_path / ".out.0123abcd.unfinished").mkdir()
    with pytest.raises(InputError, match=r"0123abcd\.unfinished was left by an export"):
        export(base, tuned, out=tmp_path)


def test_the_first_line_says_what_was_written_and_lost(base, tuned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = CliRunner().invoke(app, ["export", base, str(tuned), "--out", "shipped"]).stdout
    start, end, written = (
        torch.cat([p.flatten() for p in load(f).parameters()]).double()
        for f in (base, tuned, "shipped")
    )
    lost = 1 - (written - start) @ (end - start) / (end - start).square().sum()
    assert printed.startswith(f"Wrote shipped in bf16 with nearest rounding, which lost {lost:.0%}")
    assert str(tuned) in printed.replace("\n", "")


@pytest.mark.slow
def test_a_kill_leaves_nothing_that_looks_like_a_model(base, tuned, tmp_path):
    script = (
        "import os, sys, ulpfreeze\n"
        "from ulpfreeze.exports.writer import Writer\n"
        "Writer.finish = lambda *_: os.kill(os.getpid(), 9)\n"
        "ulpfreeze.export(*sys.argv[1:3], out=sys.argv[3])"
    )
    done = subprocess.run([sys.executable, "-c", script, base, tuned, tmp_path / "out"])
    assert done.returncode == -signal.SIGKILL
    left = list(tmp_path.rglob("*"))
    assert left and all(path.name.endswith(".unfinished") for path in left)
    (hidden,) = tmp_path.iterdir()
    assert hidden.name in export(base, tuned, out=tmp_path / "out").to_text(verbose=True)


def test_an_audit_takes_two_plain_models(gpt2, tmp_path):
    before, after = load(gpt2).bfloat16(), nudged(load(gpt2).bfloat16().float()).bfloat16()
    after.save_pretrained(tmp_path / "tuned")
    result = audit([gpt2, tmp_path / "tuned"])
    same = before.transformer.wte.weight == after.transformer.wte.weight
    share = result["bf16"].tensors["transformer.wte.weight"].frozen_share
    assert share.tolist() == [same.double().mean().item()] and 0.5 < share[0] < 1
    assert (result.evidence, result["bf16"].harm) == ("weights-only", "undetermined")
