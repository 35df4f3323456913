"""Padding stays where it matters to a few texts alone, which a trial on others would miss."""

import pytest
import torch
from torch import nn

from fastlin import Sketch
from tests.data.test_trimming import MEMBERS, assert_same, both, predicting
from tests.helpers.padding import WORDS
from tests.helpers.support import choices

COUNT, WIDTH = 200, 80


def long_texts(seed):
    """Texts of 20 to 39 tokens."""
    generator = torch.Generator().manual_seed(seed)
    mask = (torch.arange(WIDTH) < torch.randint(20, 40, (COUNT, 1), generator=generator)).long()
    ids = torch.randint(2, WORDS, mask.shape, generator=generator)
    return {"input_ids": ids * mask, "attention_mask": mask}


class Reader(nn.Module):
    """Gives its head what `pool` makes of the embeddings, their mask and any other input."""

    def __init__(self, pool):
        super().__init__()
        torch.manual_seed(0)
        self.pool, self.embed, self.conv = pool, nn.Embedding(WORDS, 8), nn.Conv1d(8, 8, 3)
        self.head = nn.Linear(8, 3)
        self.double()

    def forward(self, input_ids, attention_mask, **others):
        return self.head(
            self.pool(self, self.embed(input_ids), attention_mask[..., None], **others)
        )


def verdicts(model, data, **settings):
    """Whether the texts were trimmed, which must have changed nothing."""
    (posterior, got), (_, expected) = both(predicting(model, data, data, **settings))
    assert_same(got, expected, MEMBERS[:3])
    return set(choices(posterior)["trimmed"])


@pytest.mark.parametrize(
    ("pool", "trimmed"),
    [
        (lambda _, x, mask: ((x - 0.8) * mask).amax(1), False),
        (lambda model, x, mask: model.conv((x * mask).mT).relu().amax(2), False),
        (lambda _, x, mask: x.masked_fill(mask == 0, -1e9).amax(1), True),
    ],
    ids=["zeros", "convolution", "masked"],
)
def test_a_maximum_that_padding_seldom_wins(pool, trimmed):
    for seed in range(3):
        assert verdicts(Reader(pool), long_texts(seed)) == {trimmed}


@pytest.mark.parametrize("absent", [-1, WIDTH - 1])
def test_positions_of_which_a_few_point_into_the_padding(absent):
    model = Reader(lambda _, x, mask, at: x[torch.arange(len(x)), at])
    data = long_texts(0) | {"at": torch.ones(COUNT, dtype=torch.long)}
    data["at"][17] = absent
    assert verdicts(model, data) == {False}


@pytest.mark.parametrize("masked", [False, True])
def test_padding_that_shows_in_the_gradient_alone(masked):
    model = Reader(lambda _, x, mask: (x * mask if masked else x).sum(1) / mask.sum(1))
    nn.init.zeros_(model.embed.weight[0])
    assert verdicts(model, long_texts(0), params="all") == {masked}


def test_a_text_that_is_all_padding_changes_no_random_row():
    data = long_texts(0)
    data["attention_mask"][5] = 0
    model = Reader(lambda _, x, mask: x)
    assert verdicts(model, data, params="all", solver=Sketch(172), batch_size=4) == {True}
