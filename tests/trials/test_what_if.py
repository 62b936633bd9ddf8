"""A trial of a run that trains fp32 weights says that it is a what-if."""

import pytest
import torch

from ulpfreeze import Schedule, Trial, trial


def run(model):
    torch.manual_seed(0)
    dtype = next(model.parameters()).dtype
    batches = [(x, x.sin()) for x in torch.randn(70, 32, 8)]

    def loss(model, batch):
        return (model(batch[0].to(next(model.parameters()).dtype)) - batch[1]).square().mean()

    def make_optimizer(model):
        return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    result = trial(model, make_optimizer, loss, batches[:60], batches[60:], Schedule(2e-4, 60))
    assert next(model.parameters()).dtype == dtype
    return result


def lora(base_dtype, upcast=True):
    import peft

    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Linear(8, 8)).to(base_dtype)
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    return peft.get_peft_model(base, config, autocast_adapter_dtype=upcast)


@pytest.mark.parametrize("base_dtype", [torch.bfloat16, torch.float32])
def test_fp32_adapters_get_a_what_if_and_nothing_to_do(base_dtype, tmp_path):
    result = run(lora(base_dtype))
    assert result.what_if == ["bf16"] and result["bf16"].harm == "severe"
    assert str(result).startswith("A what-if") and "To do" not in str(result)
    assert "A what-if" in result._repr_html_()
    result.save(tmp_path / "trial.json")
    assert str(Trial.load(tmp_path / "trial.json")) == str(result)


def test_bf16_adapters_and_a_plain_module_get_the_verdict():
    for model in (lora(torch.bfloat16, upcast=False), torch.nn.Linear(8, 8)):
        result = run(model)
        assert result.what_if is None and str(result).startswith("bf16: ")
