import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

from tests.helpers import backward, network, train
from ulpfreeze import InputError, Prediction, audit
from ulpfreeze.optim import LowPrecision

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def trainer_run(tmp_path_factory):
    """Pure bf16, with one layer frozen on purpose."""
    folder = tmp_path_factory.mktemp("bf16")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).bfloat16()
    model.model.layers[0].requires_grad_(False)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (40, 8))]
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=15, save_steps=5, learning_rate=1e-3, use_cpu=True, report_to=[]
    )
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    return folder


NORM_WEIGHTS = {
    "model.layers.1.input_layernorm.weight",
    "model.layers.1.post_attention_layernorm.weight",
    "model.norm.weight",
}


def with_cause(result, cause):
    return {name for name, tensor in result["bf16"].tensors.items() if tensor.cause == cause}


@pytest.mark.slow
def test_a_trainer_run_names_its_norm_weights_and_not_the_frozen_layer(trainer_run, tmp_path):
    result = audit(trainer_run)
    assert with_cause(result, "rounded away") == NORM_WEIGHTS
    assert {result["bf16"].tensors[name].unchanged_since for name in NORM_WEIGHTS} == {5}
    assert len(result.left_out) == 9
    assert all(
        ".0." in name and reason.startswith("not trained")
        for name, reason in result.left_out.items()
    )
    assert all(name in str(result) for name in NORM_WEIGHTS)
    result.save(tmp_path / "audit.json")
    assert str(Prediction.load(tmp_path / "audit.json")) == str(result)


def test_one_checkpoint_cannot_tell_which_layer_the_state_is_for(trainer_run):
    result = audit(trainer_run / "checkpoint-15")
    assert with_cause(result, "undetermined") > NORM_WEIGHTS
    assert not with_cause(result, "rounded away")


def test_without_state_the_cause_is_undetermined(trainer_run, tmp_path):
    for step in (5, 10, 15):
        weights = trainer_run / f"checkpoint-{step}" / "model.safetensors"
        (tmp_path / f"step_{step}.safetensors").write_bytes(weights.read_bytes())
    result = audit(tmp_path)
    assert not with_cause(result, "rounded away")
    assert with_cause(result, "undetermined") > NORM_WEIGHTS
    assert "Cause undetermined" in str(result)


def test_untrained_tensors_are_distinguished_from_rounding(tmp_path):
    model = network().bfloat16()
    model[0].bias.register_hook(torch.zeros_like)
    named = dict(model.named_parameters())
    zero_lr_group = {"params": [("3.bias", named.pop("3.bias"))], "lr": 0.0}
    optimizer = torch.optim.Adam([{"params": list(named.items())}, zero_lr_group], 1e-3)
    saved = []
    for step in range(1, 41):
        model[3].weight.requires_grad_(step <= 20)
        optimizer.zero_grad()
        backward(model, step)
        optimizer.step()
        if step % 10 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, tmp_path / f"step_{step}.pt")
            saved.append(model[0].weight.detach().clone())
    result = audit(tmp_path)
    tensors = result["bf16"].tensors
    assert result.left_out == {"0.bias": "no gradient", "3.bias": "no gradient"}
    assert (tensors["3.weight"].cause, tensors["3.weight"].unchanged_since) == ("no gradient", 20)
    assert with_cause(result, "rounded away") == {"1.weight"}
    assert with_cause(audit(tmp_path / "step_40.pt"), "rounded away") == {"1.weight"}
    same = torch.stack(saved[1:]) == torch.stack(saved[:-1])
    np.testing.assert_array_equal(tensors["0.weight"].frozen_share, same.double().mean((1, 2)))


@pytest.mark.parametrize("fix", [{"rounding": "kahan"}, {"keep_fp32": "1.weight"}])
@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed")
def test_a_fix_in_the_saved_state_is_not_reported_as_a_freeze(fix, distributed, tmp_path):
    model = network().bfloat16()
    optimizer = LowPrecision(torch.optim.Adam(model.named_parameters(), 1e-5), **fix)
    for step in (2, 4):
        train(model, optimizer, [step - 1, step])
        if distributed:
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=tmp_path / f"step_{step}")
            continue
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, tmp_path / f"step_{step}.pt")
    assert (model[1].weight == 1).all()
    result = audit(tmp_path)
    assert result.evidence == "optimizer-state"
    assert "1.weight" not in with_cause(result, "rounded away")


def test_state_dicts_in_memory_are_audited_and_nan_is_named():
    model = network().bfloat16()
    states = train(model, torch.optim.Adam(model.parameters(), 1e-3), range(3))
    assert audit(states)["bf16"].tensors["1.weight"].cause == "undetermined"
    states[2]["0.bias"][0] = torch.nan
    with pytest.raises(InputError, match=r"state dict 2: '0\.bias'"):
        audit(states)
