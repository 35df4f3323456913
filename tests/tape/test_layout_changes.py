"""What was learnt from the first batch must not be trusted on a batch that breaks it."""

import pytest
import torch
from torch import nn

import fastlin
from tests.helpers.support import (
    assert_close,
    assert_matches_dense,
    choices,
    dense_jacobian,
    forced,
    offsets_of,
)
from tests.helpers.zoo import Net, head_names

pytestmark = pytest.mark.filterwarnings("ignore:fastlin. the (fit barely|variance has)")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def predict_in_turn(model, first, later, params="all"):
    """The first batch comes several times, so that the checks made on early batches are spent."""
    model = model.double()
    names = head_names(model) if params == "last_layer" else None
    with forced("features", "rows", "factored"):
        posterior = fastlin.fit(model, [(first, None)], "classification", params=params)
        for inputs in (first, first, first, later):
            output, J = dense_jacobian(model, inputs, names)
            moved = posterior.predict([(inputs, None)]).samples - output
            assert_close(moved.flatten(1), offsets_of(posterior) @ J.T, 1e-9)


def by_split(h, counts):
    return torch.stack([bag.mean(0) for bag in h.split(counts.tolist())])


def by_slices(h, counts):
    ends = counts.cumsum(0).tolist()
    return torch.stack([h[a:b].mean(0) for a, b in zip([0, *ends], ends, strict=False)])


def by_padding(h, counts):
    return nn.utils.rnn.pad_sequence(h.split(counts.tolist()), batch_first=True).sum(1)


@pytest.mark.parametrize("pool", [by_split, by_slices, by_padding])
def test_bags_that_are_equal_only_at_first(pool, monkeypatch):
    monkeypatch.setattr("fastlin._planner.schedules._SIZES_CONFIRMED", 0)
    model = Net(
        lambda m, x, counts: m.head(pool(m.a(x).tanh(), counts)),
        a=nn.Linear(3, 4),
        head=nn.Linear(4, 1),
    )
    x = torch.randn(12, 3)
    predict_in_turn(model, (x, torch.tensor([6, 6])), (x, torch.tensor([3, 9])))


def test_documents_that_have_one_chunk_only_at_first(monkeypatch):
    monkeypatch.setattr("fastlin._planner.schedules._SIZES_CONFIRMED", 0)

    def forward(m, x):
        chunks = x.unflatten(1, (-1, 5)).transpose(0, 1).contiguous()
        return m.head(m.a(chunks).tanh().mean((0, 2)))

    model = Net(forward, a=nn.Linear(3, 4), head=nn.Linear(4, 2))
    predict_in_turn(model, torch.randn(4, 5, 3), torch.randn(4, 10, 3))


def test_a_part_that_is_empty_only_at_first():
    model = Net(
        lambda m, x, z: m.head(m.c(torch.cat([m.a(x), m.b(z)], 1)).tanh().mean(1)),
        **{name: nn.Linear(3, 3) for name in ("a", "b", "c", "head")},
    )
    x = torch.randn(2, 5, 3)
    predict_in_turn(model, (x, torch.randn(2, 0, 3)), (x, torch.randn(2, 5, 3)))


def test_examples_put_back_in_order_by_python_indices():
    def forward(m, x):
        order = x[:, 0].argsort()
        h = m.a(x[order]).tanh()
        return m.head(torch.stack([h[i] for i in order.argsort().tolist()]))

    x = torch.randn(4, 3).sort(0).values
    predict_in_turn(Net(forward, a=nn.Linear(3, 4), head=nn.Linear(4, 1)), x, x.flip(0))


@pytest.mark.parametrize("pair", [(0, 1), (4, 6), (2, 18), (7, 19)])
def test_two_examples_swapped_after_the_last_layer(pair):
    def forward(m, x):
        order = x[:, 0].argsort()
        return m.head(m.a(x[order]).tanh())[order.argsort()]

    x = torch.randn(20, 3).sort(0).values
    swapped = x.clone()
    swapped[list(pair)] = x[list(pair[::-1])]
    predict_in_turn(Net(forward, a=nn.Linear(3, 4), head=nn.Linear(4, 1)), x, swapped, "last_layer")


@pytest.mark.parametrize("schedule", ["factored", "streamed"])
@pytest.mark.parametrize(
    "settings, offsets",
    [
        ({"mode": "mean"}, [0, 4, 8]),
        ({"mode": "sum", "padding_idx": 3}, [0, 0, 8]),
        ({"mode": "mean", "include_last_offset": True}, [0, 4, 8, 11]),
    ],
)
def test_embedding_bags_keep_a_fast_schedule(settings, offsets, schedule):
    model = Net(
        lambda m, ids, starts: m.head(m.bags(ids, starts).tanh()),
        bags=nn.EmbeddingBag(11, 4, **settings),
        head=nn.Linear(4, 2),
    )
    with forced(schedule):
        J = assert_matches_dense(model.double(), (torch.arange(11), torch.tensor(offsets)))
    assert "dense" not in choices(J)["schedule"]
