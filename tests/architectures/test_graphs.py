"""Graph networks from torch_geometric, as they are, against eager PyTorch."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import GATConv, GCNConv

from tests.oracle import assert_trains_as_eager

pytestmark = pytest.mark.integration


class NodeClassifier(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.second = layer(5, 8), layer(8, 3)

    def forward(self, x, edge_index, y, train_mask):
        out = self.second(self.first(x, edge_index).relu(), edge_index)
        return nn.functional.cross_entropy(out[train_mask], y[train_mask])


def graph(nodes, edges):
    """Some of its edges are loops, which the layers replace."""
    train_mask = torch.randperm(nodes) < torch.randint(1, nodes, ())
    edge_index = torch.randint(nodes, (2, edges))
    return torch.randn(nodes, 5), edge_index, torch.randint(3, (nodes,)), train_mask


@pytest.mark.parametrize("layer", [GCNConv, GATConv])
@pytest.mark.parametrize(
    ("sizes", "compilations"),
    [
        ([(6, 20)] * 4, 1),
        pytest.param([(6, 20), (9, 31), (12, 17), (7, 50)], 2, marks=pytest.mark.slow),
    ],
)
def test_trains_on_a_mask_of_nodes(layer, sizes, compilations):
    trainer = assert_trains_as_eager(NodeClassifier(layer), [graph(*size) for size in sizes])
    assert len(trainer._traces.entries) == compilations
