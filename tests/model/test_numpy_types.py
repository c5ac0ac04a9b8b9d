"""Columns in NumPy's less usual types: narrow integers, and masked times."""

import numpy as np
import pytest

import ppl
from ppl._utils.arrays import positions_in_space
from ppl._utils.labels import as_labels, spare_labels


def test_spare_labels_do_not_wrap_round_to_those_in_use():
    assert spare_labels(as_labels(np.arange(256, dtype=np.uint8), "labels"), 2).tolist() == [256, 257]


@pytest.mark.parametrize("dtype", ["M8[D]", "M8[ns]", "m8[D]"])
def test_a_masked_time_is_missing(dtype):
    times = np.ma.array(np.arange(3).astype(dtype), mask=[0, 1, 0])
    with pytest.raises(ppl.ModelError, match="the input at row 1 is missing"):
        positions_in_space(times, "x")
