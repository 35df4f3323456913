"""The study of molecules runs on tiny models, and its rival computes the same Jacobian."""

import json

import torch

from bench import studies
from bench.report.studies import molecules
from bench.studies.molecules import Field, SchNet, jacobian_of
from tests.helpers import molecules as helper
from tests.helpers.support import assert_close, dense_jacobian


def test_every_size_of_batch_is_grouped_and_has_a_row(tmp_path, in_process):
    options = "--small", "--cases", "narrow", "--output", str(tmp_path / "a.json")
    assert studies.main(["molecules", *options]) == 0
    records = json.loads((tmp_path / "a.json").read_text())
    assert all("every group" in one["plan"] for one in records["narrow"]["sizes"])
    assert len(molecules(records).splitlines()) == 2 + 2


def test_plain_torch_writes_a_molecules_jacobian():
    torch.manual_seed(0)
    model, inputs = Field(SchNet(4, 2)).double(), helper.molecules([4])
    parts = jacobian_of(model.atoms, inputs[3], *inputs[:2]).values()
    found = torch.cat([part.flatten(1) for part in parts], 1)
    assert_close(found, dense_jacobian(model, inputs)[1], 1e-10)
