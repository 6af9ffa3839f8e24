import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hsgdet.model.network.proposals import DenseOutput, select_cells
from hsgdet.model.network.rectangles import Rectangles, decode_rectangles, encode_shapes


def make_rectangles(centres, length, width, degrees):
    axis = [np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]
    rows = [[*centre, length, width, *axis] for centre in centres]
    return Rectangles(*torch.tensor(rows, dtype=torch.float32).split(2, dim=-1))


@given(length=st.floats(4, 400), aspect=st.floats(1, 12), degrees=st.floats(-180, 180))
def test_a_rectangle_is_recovered_from_its_envelope_and_shape_code(length, aspect, degrees):
    expected = make_rectangles([(50, 70)], length * aspect, length, degrees)
    decoded = decode_rectangles(expected.compute_envelopes(), encode_shapes(expected))
    distances = torch.cdist(decoded.compute_corners().double(), expected.compute_corners().double())
    assert distances.amin(dim=1).max() < 2e-3 * length * aspect


def test_a_shape_code_of_zeros_gives_the_upright_box():
    corners = decode_rectangles(torch.tensor([10.0, 20, 50, 30]), torch.zeros(4)).compute_corners()
    assert corners.flatten().tolist() == pytest.approx([10, 20, 50, 20, 50, 30, 10, 30])


def test_diagonal_neighbours_and_nested_classes_are_proposed_but_duplicates_are_not():
    trucks = make_rectangles([(100, 100), (93, 107), (101, 100), (100, 101)], 100, 10, 45)
    logits = torch.tensor([[2.0, 2, -9], [2, 2, -9], [2, 2, -9], [2, -9, 2]])
    ranks = torch.tensor([0.9, 0.8, 0.7, 0.6])
    columns = trucks.compute_envelopes(), logits, encode_shapes(trucks), ranks
    cells, _ = select_cells(DenseOutput(*(column[None] for column in columns)), 3)
    assert cells.tolist() == [[0, 1, 3]]
