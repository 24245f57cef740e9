"""The table of torch's switches agrees with torch."""

import pytest
import torch

from ulpcheck.props.process.torch_state import PICKING_KERNELS, SWITCHES, current, switched


@pytest.mark.parametrize("name", PICKING_KERNELS)
def test_a_scripts_line_sets_what_the_table_reads_and_writes(name):
    switch, before = SWITCHES[name], current(SWITCHES)
    other = before[name] + 1 if name == "threads" else not before[name]
    with switched(**{name: before[name]}):
        exec(switch.line.format(other), {"torch": torch})
        assert current(SWITCHES) == before | {name: other}
    assert current(SWITCHES) == before


def test_switches_are_restored_after_an_exception():
    before = current(SWITCHES)
    with pytest.raises(ZeroDivisionError), switched(mkldnn=False, nnpack=False):
        _ = 1 / torch.backends.mkldnn.enabled
    assert current(SWITCHES) == before
