"""The `cost` experiment. Its times belong to the machine, so only what is counted is checked."""

import numpy as np
import pytest
import torch

from mirada import InputError
from mirada.comparing import cost as costs
from mirada.comparing.measuring import peak_bytes


def test_the_peak_counts_what_is_held_at_once_by_pytorch_and_by_numpy():
    assert peak_bytes(lambda: [torch.ones(10**6).sum() for _ in range(5)]) == pytest.approx(4e6, rel=0.02)
    assert peak_bytes(lambda: (np.ones(10**6), torch.ones(10**6))) == pytest.approx(12e6, rel=0.02)


def test_only_plain_attention_takes_quadratic_memory_and_what_is_too_large_is_not_run(monkeypatch):
    monkeypatch.setattr(costs, "WIDTH", 64)
    monkeypatch.setattr(costs, "MOST_BYTES", 10**8)
    monkeypatch.setattr(costs, "seconds", lambda work: work() is None or 1e-9)
    torch.manual_seed(0)
    result = costs.cost(lengths=[2048, 1024, 2**22], widths=[64, 128], threads=1)
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
    assert {row["kind"] for row in result.rows} == set(costs.KINDS)
    for row in (row for row in result.rows if row["sweep"] != "width"):
        assert (row["MB"] is None) == (row["milliseconds"] is None) == (row["tokens"] == 2**22)
        assert (row["memory exponent"] > 1.8) == (row["kind"] == "plain"), row
    assert "Memory of a training step" in str(result)


@pytest.mark.parametrize("options", [{"lengths": []}, {"lengths": [0]}, {"lengths": "12"}, {"widths": [100]}])
def test_sizes_that_cant_be_measured_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        costs.cost(**options)
