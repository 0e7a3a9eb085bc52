import pytest
import torch
from torch import tensor
from torch_geometric.data import Data

from schur_triton.data.graphs import Graphs

NO_EDGES = torch.empty(2, 0, dtype=torch.long)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_edges_are_canonicalised_with_their_features(dtype):
    edge_index = tensor([[3, 1, 2, 0, 1, 2], [1, 0, 2, 1, 0, 0]], dtype=dtype)
    graphs = Graphs.from_edge_index(edge_index, 5, edge_attr=tensor([13, 1, 22, 1, 1, 2]))
    assert graphs.edges.tolist() == [[0, 1], [0, 2], [1, 3]]
    assert graphs.edges.dtype == torch.int64
    assert graphs.edge_attr.tolist() == [[1], [2], [13]]
    assert (len(graphs), graphs.num_vertices, graphs.num_edges) == (1, 5, 3)


def test_vertex_indices_are_global():
    edge_index = tensor([[0, 1, 2, 0], [1, 0, 1, 0]], dtype=torch.int8)
    graphs = Graphs.from_arrays(tensor([200, 0, 3, 1]), tensor([2, 0, 1, 1]), edge_index)
    assert graphs.edges.tolist() == [[0, 1], [201, 202]]
    assert graphs.vertex_ptr.tolist() == [0, 200, 200, 203, 204]
    assert graphs.edge_ptr.tolist() == [0, 1, 1, 2, 2]


def test_absent_features_are_a_column_of_zeros():
    graphs = Graphs.from_edge_index(tensor([[0], [1]]), 2)
    assert graphs.x.tolist() == [[0], [0]]
    assert graphs.edge_attr.tolist() == [[0]]
    assert graphs.y.shape == (1, 0)


@pytest.mark.parametrize("vertex", [-1, 2])
def test_out_of_range_vertex_error_names_the_edge(vertex):
    edge_index = tensor([[0, 0], [2, vertex]])
    with pytest.raises(ValueError, match=rf"graph 1 has the edge \(0, {vertex}\).* 2 vertices"):
        Graphs.from_arrays(tensor([3, 2, 4]), tensor([1, 1, 0]), edge_index)


def test_conflicting_edge_attr_is_rejected():
    with pytest.raises(ValueError, match=r"graph 0 gives the edge \(1, 2\) two different values"):
        Graphs.from_edge_index(tensor([[0, 1, 2], [1, 2, 1]]), 3, edge_attr=tensor([1, 1, 2]))


def test_nan_edge_attr_in_both_directions_is_accepted():
    edge_attr = tensor([[1.0, torch.nan], [1.0, torch.nan]])
    graphs = Graphs.from_edge_index(tensor([[0, 1], [1, 0]]), 2, edge_attr=edge_attr)
    torch.testing.assert_close(graphs.edge_attr, edge_attr[:1], equal_nan=True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"edge_index": tensor([[0, 1]] * 3)}, ValueError, r"shape \[2, edges\], not \[3, 2\]"),
        ({"edge_index": tensor([[0.0], [1.0]])}, TypeError, "edge_index must hold integers"),
        ({"x": torch.zeros(3)}, ValueError, "x has 3 rows, not 2"),
        ({"edge_attr": torch.zeros(2)}, ValueError, "edge_attr has 2 rows, not 1"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, error, message):
    with pytest.raises(error, match=message):
        Graphs.from_edge_index(**{"edge_index": tensor([[0], [1]]), "num_nodes": 2, **arguments})


def test_edge_counts_must_cover_the_edge_index():
    with pytest.raises(ValueError, match="edge_index has 1 columns, not 2"):
        Graphs.from_arrays(tensor([2]), tensor([2]), tensor([[0], [1]]))


def test_pyg_data_with_bondless_graphs():
    both_ways = tensor([[0, 1], [1, 0]])
    graphs = Graphs.from_data(
        [
            Data(x=tensor([[5, 1]]), y=tensor([0.5])),
            Data(x=tensor([[6, 2], [7, 3]]), edge_index=both_ways, edge_attr=tensor([4, 4]), y=2),
            Data(x=tensor([[8, 4]]), edge_index=NO_EDGES, edge_attr=torch.empty(0, 3), y=1.5),
        ]
    )
    assert graphs.x.tolist() == [[5, 1], [6, 2], [7, 3], [8, 4]]
    assert graphs.edges.tolist() == [[1, 2]]
    assert graphs.edge_attr.tolist() == [[4]]
    assert graphs.edge_attr.dtype == torch.int64
    assert graphs.y.tolist() == [[0.5], [2.0], [1.5]]
    assert graphs.edge_ptr.tolist() == [0, 0, 1, 1]


def test_pyg_data_with_no_bond_at_all_keeps_its_feature_columns():
    ion = Data(x=tensor([[11]]), edge_index=NO_EDGES, edge_attr=torch.empty(0, 3, dtype=torch.long))
    assert Graphs.from_data([ion, ion]).edge_attr.shape == (0, 3)


def test_inconsistent_pyg_data_is_rejected():
    with pytest.raises(ValueError, match="x of graph 1 has 0 rows, not 2"):
        Graphs.from_data([Data(x=tensor([1])), Data(num_nodes=2)])
    with pytest.raises(ValueError, match="x of graph 1 has 2 columns, not 1"):
        Graphs.from_data([Data(x=tensor([1])), Data(x=tensor([[1, 2]]))])
    with pytest.raises(ValueError, match="holds no graph"):
        Graphs.from_data([])
