import pytest
import torch

from tests.helpers import network, train
from ulpfreeze import Schedule, predict, preflight, record
from ulpfreeze.stream import tensor_names

PLAIN = [name for name, _ in network().named_parameters()]


def wrapped(*prefixes):
    model = network()
    for prefix in reversed(prefixes):
        inner, model = model, torch.nn.Module()
        model.add_module(prefix, inner)
        model.forward = inner.forward
    return model, torch.optim.SGD(model.parameters(), 0.01)


@pytest.mark.parametrize(
    "prefixes", [["module"], ["_orig_mod", "module"], ["_forward_module", "module", "_orig_mod"]]
)
def test_a_tensor_has_one_name_live_and_saved(prefixes, tmp_path):
    model, optimizer = wrapped(*prefixes)
    with record(model, optimizer) as recording:
        train(model, optimizer, [0])
    torch.save(model.state_dict(), tmp_path / "w.pt")
    forecasts = [
        preflight(w, Schedule(1e-3, 9)) for w in (model, model.state_dict(), tmp_path / "w.pt")
    ]
    for result in (predict(recording), *forecasts):
        assert list(result["bf16"].tensors) == PLAIN


def test_a_pattern_with_the_wrappers_prefix_still_matches():
    model, optimizer = wrapped("_forward_module")
    with record(model, optimizer, include="_forward_module.0.*", exclude="0.bias") as recording:
        train(model, optimizer, [0])
    assert list(predict(recording)["bf16"].tensors) == ["0.weight"]


def test_a_trace_whose_names_have_the_prefix_resumes(tmp_path, monkeypatch):
    model, optimizer = wrapped("_forward_module")
    with monkeypatch.context() as released:
        released.setattr(tensor_names, "unwrapped", lambda names: {name: name for name in names})
        with record(model, optimizer, path=tmp_path / "trace"):
            train(model, optimizer, [0])
    with record(model, optimizer, path=tmp_path / "trace"):
        train(model, optimizer, [1])
    result = predict(tmp_path / "trace")["bf16"]
    assert result.steps.tolist() == [1, 2]
    assert list(result.tensors) == [f"_forward_module.{name}" for name in PLAIN]
