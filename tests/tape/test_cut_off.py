"""A survey that a zero matrix kept in the dark is dropped once that matrix changes."""

import torch
from torch import nn

from fastlin._tape import Weight, record, survey


def test_a_survey_lasts_as_long_as_the_zeros():
    first, second, x = nn.Linear(3, 4, bias=False), nn.Linear(4, 2, bias=False), torch.randn(5, 3)
    weights = {
        id(first.weight): Weight.whole(0, (4, 3)),
        id(second.weight): Weight.whole(12, (2, 4)),
    }

    def taped():
        output = second(first(x))
        return record(output, weights, torch.float32), output

    nn.init.zeros_(second.weight)
    found = survey(*taped())
    assert found.cut_off and not found.watched and len(found.sites(taped()[0], 5)) == 2
    nn.init.ones_(second.weight)
    assert found.sites(taped()[0], 5) is None and not survey(*taped()).cut_off
