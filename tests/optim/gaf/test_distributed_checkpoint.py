import copy

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.helpers import backward, network, same_weights, weights
from ulpfreeze.optim import GAF, LowPrecision


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda o: LowPrecision(o, "bf16", "kahan")])
def test_a_run_resumes_with_a_warning_of_what_was_not_saved(wrap):
    def start():
        model = network()
        return model, GAF(wrap(torch.optim.AdamW(model.parameters())), threshold=2)

    def step(model, gaf, number):
        for micro in range(2):
            backward(model, 2 * number + micro)
            gaf.accumulate()
        gaf.step()

    first, second = start(), start()
    step(*first, 1)
    with pytest.warns(RuntimeWarning, match="leaves out GAF's seed, skip count"):
        saved, state = copy.deepcopy(get_state_dict(*first))
        set_state_dict(*second, model_state_dict=saved, optim_state_dict=state)
    for run in (first, second):
        step(*run, 2)
    assert same_weights(weights(first[0]), weights(second[0]))
