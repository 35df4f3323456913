"""Empty batches, packed sequences, and sparse and nested tensors."""

import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn
from torch.nn.utils import rnn
from torch.utils.data import DataLoader

import fastlin
from fastlin._data import Batches, as_batch, as_inputs
from fastlin._tape.rules import base
from tests.helpers.end_to_end import BOTH, TINY_DATA, assert_works
from tests.helpers.oracle import Examples, Loader
from tests.helpers.support import assert_close, choices
from tests.helpers.zoo import Net, floats

pytestmark = [TINY_DATA, pytest.mark.filterwarnings("ignore:Sparse .* beta:UserWarning")]


def network(function=lambda m, x: m.head(m.body(x).tanh())):
    torch.manual_seed(0)
    return Net(function, body=nn.Linear(5, 3), head=nn.Linear(3, 2)).double()


SIZES = [0, 3, 1, 0, 0, 6, 0]
EMPTIES = {
    "list": lambda x, y: list(zip(x.split(SIZES), y.split(SIZES), strict=True)),
    "iterable": lambda x, y: Loader(EMPTIES["list"](x, y)),
    "nothing at all": lambda x, y: [None, (x[:4], y[:4]), [], ([], []), {}, (x[4:], y[4:]), ()],
    "sampler": lambda x, y: DataLoader(
        Examples(x, y), batch_sampler=[at.tolist() for at in torch.arange(10).split(SIZES)]
    ),
}


@BOTH
@pytest.mark.parametrize("form", EMPTIES)
def test_empty_batches_are_skipped(form, params):
    model, x, y = network(), floats(5)(10), floats(2)(10)
    assert_works(model, EMPTIES[form](x, y), [(x,)], y, params)


@pytest.mark.parametrize("solver", [fastlin.SGD(epochs=3), fastlin.Projection(), fastlin.Sketch()])
def test_empty_batches_change_no_sample(solver):
    model, x, y = network(), floats(5)(10), floats(2)(10)
    batches = EMPTIES["list"](x, y)
    fits = [
        fastlin.fit(model, data, "regression", params="all", solver=solver)
        for data in (
            DataLoader(batches, None),
            DataLoader([batch for batch in batches if len(batch[0])], None),
        )
    ]
    assert_close(fits[0].predict(list(x.split(SIZES))).samples, fits[1].predict(x).samples, 1e-10)


def test_empty_batches_beside_shared_inputs():
    model, x, y = network(lambda m, x, A: m.head(m.body(x @ A))), floats(5)(4), floats(2)(4)
    A = floats(5)(5)
    assert_works(model, [((x[:0], A), y[:0]), ((x, A), y)], [(x, A)], y, "all")


@pytest.mark.parametrize("kind", [list, Loader])
def test_only_empty_batches(kind):
    with pytest.raises(fastlin.FastlinError, match="The data is empty"):
        fastlin.fit(network(), kind([(floats(5)(0), floats(2)(0))] * 2), "regression")


def reader(kind=nn.LSTM):
    def forward(m, packed, extra=0):
        states, lengths = rnn.pad_packed_sequence(m.rnn(packed)[0], batch_first=True)
        return m.head(states.sum(1) / lengths[:, None]) + extra

    torch.manual_seed(0)
    return Net(forward, rnn=kind(2, 2, bidirectional=True), head=nn.Linear(4, 1)).double()


def packed(*lengths):
    return rnn.pack_sequence([floats(2)(n) for n in lengths], enforce_sorted=False)


@BOTH
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_batches_of_packed_sequences(kind, params):
    model, y = reader(kind), floats(1)(7)
    inputs = [packed(2, 2, 2), packed(1, 3, 2), packed(3)]
    data = list(zip(inputs, y.split(3), strict=True))
    assert_works(model, data, [(x,) for x in inputs], y, params, batch=inputs[0])


@BOTH
def test_a_whole_packed_sequence_is_one_batch(params):
    model, x, extra, y = reader(), packed(*[1, 2] * 17), floats(1)(34), floats(1)(34)
    assert_works(model, ((x, extra), y), [(x, extra)], y, params)
    posterior = fastlin.fit(model, [x, y], "regression", params=params)
    for inputs in (x, [x], (x, None)):
        assert_close(posterior.predict(inputs).output, model(x).detach(), 1e-12)


def test_batch_sizes_stay_on_the_cpu_and_count_as_data():
    (moved,) = as_inputs(packed(1, 2)).map(lambda t: t.to("meta")).args
    assert moved.data.is_meta and moved.sorted_indices.is_meta and moved.batch_sizes.is_cpu
    x, sizes = floats(2)(4), torch.tensor([[2, 2], [3, 1]])
    assert len({as_batch(rnn.PackedSequence(x, own), 0).digest() for own in sizes}) == 2


def counts(rows=40):
    return torch.randint(4, (rows, 5)).double() * (torch.rand(rows, 5) < 0.4)


def uncoalesced(x):
    half = (x / 2).to_sparse()
    indices, values = half.indices().repeat(1, 2).flip(1), half.values().repeat(2).flip(0)
    return torch.sparse_coo_tensor(indices, values, x.shape, check_invariants=True)


LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "uncoalesced": uncoalesced,
    "hybrid": lambda x: x.to_sparse(1),
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "scipy csr": lambda x: sparse.csr_matrix(x.numpy()),
    "scipy integers": lambda x: sparse.coo_array(x.numpy().astype(np.int64)),
}


@BOTH
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sparse_features(layout, params):
    model, x, y, made = network(), counts(), floats(2)(40), LAYOUTS[layout]
    assert_works(model, (made(x), y), [(x,)], y, params, batch=made(x))
    batches = [(made(x[:0]), y[:0]), (made(x[:9]), y[:9]), (made(x[9:]), made(y[9:].round()))]
    assert_works(model, batches, [(x,)], torch.cat((y[:9], y[9:].round())), params)


@BOTH
@pytest.mark.parametrize(
    "first",
    [
        lambda m, x: m.body(x - 1),
        lambda m, x: torch.sparse.mm(x, m.body.weight.T),
        lambda m, x: (
            torch.zeros(len(x), 3)
            .double()
            .index_add(0, x.indices()[0], m.body.weight.T[x.indices()[1]] * x.values()[:, None])
        ),
    ],
    ids=["dense only", "either", "sparse only"],
)
def test_a_model_gets_the_layout_that_it_can_use(first, params):
    model, x, y = network(lambda m, x: m.head(first(m, x).tanh())), counts(), floats(2)(40)
    try:
        model(call := x.to_sparse())
    except (RuntimeError, NotImplementedError):
        call = x
    assert_works(model, (sparse.csr_array(x.numpy()), y), [(call,)], y, params)


def test_a_sparse_operand_too_large_to_write_out(monkeypatch):
    monkeypatch.setattr(base, "_MOST_DENSE", 10)
    model, x, y = network(), counts(12), floats(2)(12)
    operator = assert_works(model, (x.to_sparse(), y), [(x.to_sparse(),)], y, "all")
    assert "Addmm0" in choices(operator)["without_rule"]


@pytest.mark.parametrize("layout", ["coo", "scipy csr"])
def test_a_dataset_of_sparse_rows(layout):
    model, x, y = network(), counts(), floats(2)(40)
    matrix = LAYOUTS[layout](x)
    data = torch.utils.data.Subset([(matrix[at], y[at]) for at in range(40)], range(40))
    assert_works(model, data, [(x,)], y, "all")


@pytest.mark.parametrize("layout", ["uncoalesced", "csr", "csc"])
def test_a_batch_of_sparse_rows_does_not_read_the_rest(layout):
    torch.manual_seed(0)
    x = counts(4000)
    batches = Batches(LAYOUTS[layout](x), 8)
    with torch.profiler.profile(profile_memory=True) as profile:
        (last,) = batches.last().inputs.args
    assert torch.equal(last.to_dense(), x[-8:])
    assert max(event.cpu_memory_usage for event in profile.events()) < 2000


def test_sparse_values_are_checked_and_digested():
    x = counts()
    assert as_batch(x.to_sparse(), 0).digest() != as_batch(2 * x.to_sparse(), 0).digest()
    with pytest.raises(fastlin.FastlinError, match="inputs of batch 1 hold NaN"):
        bad = x.index_fill(0, torch.tensor(35), torch.nan).to_sparse_csr()
        fastlin.fit(network(), bad, "classification")


def adjacency(nodes=40):
    return (torch.rand(nodes, nodes) < 0.1).double() + torch.eye(nodes)


@BOTH
@pytest.mark.parametrize("layout", ["coo", "csr", "scipy csr"])
def test_a_sparse_adjacency_as_an_input(layout, params):
    model = network(lambda m, x, A: torch.sparse.mm(A, m.head((A @ m.body(x)).tanh())))
    x, A, y = floats(5)(40), adjacency(), floats(2)(40)
    inputs = x, LAYOUTS[layout](A)
    assert_works(model, (inputs, y), [(x, A.to_sparse())], y, params, batch=inputs)


@BOTH
@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_a_sparse_adjacency_as_a_buffer(layout, params):
    model = network(lambda m, x: m.head((m.A @ m.body(x)).tanh()))
    model.register_buffer("A", LAYOUTS[layout](adjacency()))
    x, y = floats(5)(40), floats(2)(40)
    assert_works(model, (x, y), [(x,)], y, params)


@pytest.mark.filterwarnings("ignore:Sparse invariant:UserWarning")
def test_learnt_weights_of_edges():
    def forward(m, x):
        A = torch.sparse_coo_tensor(edges, m.edges.exp(), (6, 6))
        return m.head(torch.sparse.mm(A, m.body(x)).tanh())

    model, edges = network(forward), adjacency(6).nonzero().T
    model.edges = nn.Parameter(floats()(edges.shape[1]))
    x, y = floats(5)(6), floats(2)(6)
    assert_works(model, (x, y), [(x,)], y, "all")


def test_a_sparse_parameter_can_only_stay_fixed():
    model = network(lambda m, x: m.head(torch.sparse.mm(m.A, m.body(x)).tanh()))
    model.A = nn.Parameter(adjacency(6).to_sparse())
    x, y = floats(5)(6), floats(2)(6)
    assert_works(model, (x, y), [(x,)], y, "last_layer")
    with pytest.raises(fastlin.FastlinError, match="parameter A is sparse"):
        fastlin.fit(model, (x, y), "regression", params="all")


@BOTH
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested:UserWarning")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(layout, params):
    model = network(lambda m, x: m.head(m.body(x).relu().to_padded_tensor(0.0).sum(1)))
    x = torch.nested.nested_tensor([floats(5)(n) for n in (2, 1, 3)], layout=layout)
    y = floats(2)(3)
    assert_works(model, (x, y), [(x,)], y, params)
    with pytest.raises(fastlin.FastlinError, match="output is a nested tensor"):
        fastlin.fit(network(), x, "classification", params=params)
