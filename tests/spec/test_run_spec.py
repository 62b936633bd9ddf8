"""Each source gives one frozen `RunSpec`, which says where its facts came from."""

import dataclasses

import pytest
import torch

import ulpfreeze
from tests.setups.helpers import tiny_llama, written
from ulpfreeze.advice.verdict import finish
from ulpfreeze.checkpoints.weights import open_weights
from ulpfreeze.forecast.from_weights import forecast_from_weights
from ulpfreeze.replay.options import Options
from ulpfreeze.schedules.schedule import Overrides
from ulpfreeze.setups.from_config import spec_from_config
from ulpfreeze.setups.from_live import spec_from_live
from ulpfreeze.spec.flags import Flags
from ulpfreeze.spec.from_weights import spec_from_weights
from ulpfreeze.spec.optimizer import OptimizerSpec
from ulpfreeze.spec.run_spec import Origin
from ulpfreeze.stream.tensor_names import Scope

SCHEDULE = ulpfreeze.Schedule(1e-5, 60, "constant")
CONFIG = {"learning_rate": 1e-5, "max_steps": 60, "lr_scheduler_type": "constant"}
CONFIG |= {"adam_beta2": 0.95, "weight_decay": 0.1, "dtype": "bfloat16"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("model"), "bfloat16")


def flags(**optimizer):
    return Flags(OptimizerSpec(**optimizer), Scope(), from_step=0, ema_decay=None, master=False)


def from_config(folder, model, given):
    path = written(folder, CONFIG | {"model_name_or_path": model})
    unset = dict.fromkeys(("launcher", "model", "trainer_name", "revision"))
    return spec_from_config(path, Overrides(), given, **unset)


def from_module(model):
    import transformers

    module = transformers.LlamaForCausalLM.from_pretrained(model)
    matrices = [p for p in module.parameters() if p.dim() > 1]
    vectors = [p for p in module.parameters() if p.dim() == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, 1e-5, (0.9, 0.95), weight_decay=0.1)
    return spec_from_live(module, SCHEDULE, flags(), optimizer)


def test_flags_a_config_and_a_module_describe_the_same_run_alike(tmp_path, model):
    given = flags(betas=(0.9, 0.95), weight_decay=0.1)
    by_origin = {
        Origin.FLAG: spec_from_weights(open_weights(model), SCHEDULE, given)[0],
        Origin.CONFIG: from_config(tmp_path, model, flags())[0],
        Origin.LIVE_OPTIMIZER: from_module(model)[0],
    }
    for origin, spec in by_origin.items():
        assert spec.betas.origin is origin
        assert spec.tensors.keys() == by_origin[Origin.FLAG].tensors.keys()
        for name, tensor in spec.tensors.items():
            assert tensor.rule.name == "Adam"
            assert tensor.betas == (0.9, 0.95)
            assert tensor.weight_decay == (0.0 if "norm" in name else 0.1)
            assert tensor.schedule.rates([1, 60]).tolist() == [1e-5, 1e-5]


def test_a_flag_overrides_only_its_own_fact(tmp_path, model):
    spec, _ = from_config(tmp_path, model, flags(weight_decay=0.2))
    assert spec.weight_decay == (0.2, Origin.FLAG)
    assert spec.betas == ((0.9, 0.95), Origin.CONFIG)


def test_what_no_source_says_is_assumed_and_names_its_flag(model):
    spec, _ = spec_from_weights(open_weights(model), SCHEDULE, flags(betas=(0.8, 0.9)))
    assert spec.rule.is_assumed
    assert spec.weight_decay.is_assumed
    notes = " ".join(ulpfreeze.preflight(model, SCHEDULE, betas=(0.8, 0.9)).notes)
    assert "give --optimizer and --weight-decay if" in notes


def test_finishing_changes_neither_the_spec_nor_the_analysis(tmp_path, model):
    spec, weights = from_config(tmp_path, model, flags())
    options = Options.of("bf16")
    analysis = forecast_from_weights(spec, weights, options)
    before = analysis.prediction.to_dict()
    finished = finish(analysis, options, trainer=spec.trainer)
    assert finished.setup.harm_without_master == "severe"
    assert analysis.prediction.to_dict() == before
    assert finish(analysis, options, trainer=spec.trainer).to_dict() == finished.to_dict()
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.schedule = SCHEDULE
