"""What a live audit measures from the weights alone, against a float32 shadow of the optimizer."""

import pytest
import torch

import ulpfreeze
from tests.watch.scripts.home_made import HomeMade
from tests.watch.scripts.shadow import Shadow, loss_of, network


def audited(make, steps=100, dtype=torch.bfloat16, shadow_kind=None):
    model = network(dtype)
    optimizer = make(model.parameters())
    shadow = Shadow(optimizer, shadow_kind)
    with ulpfreeze.record(model, optimizer) as recording:
        for _ in range(steps):
            model.zero_grad()
            loss_of(model).backward()
            optimizer.step()
    return ulpfreeze.audit(recording), shadow.applied / shadow.intended


@pytest.mark.parametrize(
    ("kind", "lr", "dtype"),
    [(torch.optim.AdamW, lr, torch.bfloat16) for lr in (5e-6, 3e-5, 1e-4, 3e-4, 1e-3)]
    + [(torch.optim.SGD, lr, torch.bfloat16) for lr in (3e-3, 3e-2)]
    + [(torch.optim.RMSprop, 3e-5, torch.bfloat16)]
    + [(HomeMade, 1e-4, torch.bfloat16), (HomeMade, 1e-5, torch.float16)],
)
def test_the_progress_under_nearest_rounding(kind, lr, dtype):
    result, real = audited(lambda parameters: kind(parameters, lr), dtype=dtype)
    (measured,) = result.values()
    assert result.rounding == "nearest"
    assert measured.delivered_progress == pytest.approx(real, abs=0.05)


def test_an_update_that_no_weight_shows_is_taken_to_be_like_the_others():
    """A known miss: the target is an error of 0.05, and it is 0.57 (0.64 against 0.07).

    Adafactor's update grows with a tensor's weights. That of the norm is most of this model's,
    and all of it is lost, so nothing shows its size.
    """
    result, real = audited(lambda parameters: torch.optim.Adafactor(parameters, 1e-3))
    assert result["bf16"].tensors["1.weight"].delivered_progress == 0
    assert result["bf16"].delivered_progress == pytest.approx(real, abs=0.6)


def test_a_tensor_with_larger_updates_than_the_rest_does_not_clear_a_run():
    result, _ = audited(lambda parameters: torch.optim.Adafactor(parameters, 1e-2))
    assert (result.rounding, result["bf16"].delivered_progress) == ("nearest", None)


def test_one_step_that_changes_every_weight_does_not_clear_a_run():
    def make(parameters):
        optimizer, steps = HomeMade(parameters, 1e-5), iter(range(100))

        def shrink(*_):
            for p in optimizer.param_groups[0]["params"] if next(steps) == 5 else ():
                p.data.mul_(0.99)

        optimizer.register_step_post_hook(shrink)
        return optimizer

    assert audited(make, steps=32)[0].rounding == "nearest"


@pytest.mark.parametrize("lr", [1e-5, 1e-4])
@pytest.mark.parametrize("way", ["stochastic", "kahan", "master", "hidden-master"])
def test_an_unknown_optimizer_that_keeps_its_updates_is_not_blamed(way, lr):
    result, _ = audited(lambda parameters: HomeMade(parameters, lr, way))
    assert result.rounding == ("stochastic" if way == "stochastic" else "kahan")
    measured = result["bf16"]
    assert (measured.harm, measured.freeze_step, measured.delivered_progress) == ("none", None, 1)
    assert "its weights show" in result.notes[0]


def test_an_option_that_has_no_effect_does_not_clear_a_run():
    def make(parameters):
        optimizer = HomeMade(parameters, 3e-5)
        optimizer.bf16_stochastic_round = True
        return optimizer

    result, _ = audited(make)
    assert (result.rounding, result["bf16"].harm) == ("nearest", "severe")


def test_a_few_steps_do_not_pass_a_kahan_buffer_off_as_nearest_rounding():
    result, _ = audited(lambda parameters: HomeMade(parameters, 1e-5, "kahan"), steps=1)
    assert result["bf16"].delivered_progress is None
