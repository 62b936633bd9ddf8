import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tests.optim.gaf.helpers import flat
from ulpfreeze.optim import CDRGE

LAYERS = [
    (nn.LSTM, {}),
    (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True, "proj_size": 2}),
    (nn.LSTM, {"bias": False, "proj_size": 2}),
    (nn.GRU, {"num_layers": 2, "bidirectional": True}),
    (nn.RNN, {"bias": False}),
    (nn.RNN, {"nonlinearity": "relu"}),
    (nn.LSTMCell, {}),
    (nn.GRUCell, {"bias": False}),
    (nn.RNNCell, {}),
]


@pytest.mark.parametrize(("layer", "options"), LAYERS)
def test_batched_recurrent_layers_equal_the_fused_ones(layer, options):
    def run(batch):
        torch.manual_seed(0)
        model = layer(3, 4, **options).double()
        cell = isinstance(model, nn.RNNCellBase)
        inputs = torch.randn((2, 3) if cell else (5, 2, 3), dtype=torch.float64)

        def closure():
            first = model(inputs)
            outputs = flat(tree_leaves(model(inputs, first if cell else first[1])))
            return outputs @ torch.arange(len(outputs), dtype=torch.float64).sin()

        CDRGE(model.parameters(), 0.1, probes=5, batch=batch, model=model).step(closure)
        return flat([*model.parameters(), closure()])

    torch.testing.assert_close(run(3), run(1), rtol=0, atol=1e-12)


def test_the_error_from_a_closure_that_vmap_cannot_run_names_the_fix():
    model = nn.Linear(1, 1)
    before, optimizer = flat(model.parameters()), CDRGE(model.parameters(), 1, batch=2, model=model)
    with pytest.raises(RuntimeError, match="pass batch=1"):
        optimizer.step(lambda: model(torch.ones(1)).item())
    assert torch.equal(flat(model.parameters()), before)
