"""The property that counts changes through a parameter's `.data`."""

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from harness.releases import from_torch
from safedist._system.torch.aliases import Aliases


def test_writes_are_counted_and_reads_are_not():
    layer = nn.Linear(4, 4)
    aliases = Aliases(layer.parameters())
    for _ in range(10_000):
        layer.weight.data.norm()
    assert aliases.count_changes() == 0
    layer.weight.data.view(-1).zero_()
    aliases.let_go()
    assert aliases.count_changes() == 1 and not layer.weight.any()


@from_torch(2, 0)
def test_memory_that_a_parameter_has_given_up_is_freed():
    layer = nn.Linear(4, 4)
    aliases = Aliases(layer.parameters())
    earlier = StorageWeakRef(layer.weight.data.untyped_storage())
    layer.double()
    assert earlier.expired() and aliases.count_changes() == 2


@from_torch(2, 0)
def test_a_graph_that_is_attached_to_an_alias_is_not_kept():
    layer, batch = nn.Linear(4, 4), torch.ones(4)
    aliases, held = Aliases(layer.parameters()), StorageWeakRef(batch.untyped_storage())
    layer.bias.data.add_(layer(batch))
    del batch
    assert held.expired() and aliases.count_changes() == 1


def test_a_wrong_assignment_raises_torchs_error():
    layer = nn.Linear(4, 4)
    aliases = Aliases(layer.parameters())
    with pytest.raises(TypeError, match="has to be a tensor"):
        layer.weight.data = 1
    assert aliases.count_changes() == 0


@from_torch(2, 4)
def test_a_model_that_uses_data_compiles_into_one_graph():
    class Reading(nn.Linear):
        def forward(self, x):
            return x @ self.weight.data

    layer, x = Reading(4, 4), torch.ones(4)
    aliases = Aliases(layer.parameters())
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
    assert aliases.count_changes() == 0
