"""Texts may come from loaders other than torch's, and beside their classes' names."""

import accelerate
import lightning
import pytest
from torch.utils.data import DataLoader

import fastlin
from tests.data.test_pipelines import LABELS, TEXTS, named, pipeline_of
from tests.helpers.support import assert_close


class OwnLoader:
    def __iter__(self):
        return (TEXTS[at : at + 30] for at in range(0, len(TEXTS), 30))


SOURCES = {
    "own": OwnLoader,
    "Fabric": lambda: lightning.Fabric(accelerator="cpu").setup_dataloaders(DataLoader(TEXTS, 16)),
    "Accelerate": lambda: accelerate.data_loader.prepare_data_loader(
        DataLoader(TEXTS, 16), None, 1, 0
    ),
    "list with names": lambda: [TEXTS, named(LABELS)],
}


@pytest.mark.parametrize("source", SOURCES)
def test_each_source_gives_what_a_list_does(source):
    pipe = pipeline_of()
    got, expected = (
        fastlin.fit(pipe, data, "classification").predict(data).variance
        for data in (SOURCES[source](), TEXTS)
    )
    assert_close(got, expected, 1e-8)
