"""Gram matrices across batches, against dense Jacobians; and subsampling."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastlin import FastlinError
from fastlin._operators import gram
from fastlin.theory import empirical_kernel
from tests.helpers import zoo
from tests.helpers.oracle import Examples, Loader
from tests.helpers.support import SCHEDULES, assert_close, dense_jacobian, forced


def dense_gram(model, batches, names=None):
    J = torch.cat([dense_jacobian(model, x, names)[1] for x in batches])
    return J @ J.T


def subsample(*arguments, **settings):
    with pytest.warns(RuntimeWarning, match="random subsample"):
        kernel = empirical_kernel(*arguments, **settings)
    assert kernel.subsampled
    return kernel


def rows_of(kernel, outputs):
    """The kernel's rows among all the data's, if it holds whole examples."""
    return (kernel.examples[::outputs, None] * outputs + torch.arange(outputs)).flatten()


@pytest.fixture
def small():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    return model, torch.randn(22, 3), torch.randn(22, 2)


@pytest.mark.parametrize(
    "name",
    [
        *("mlp", "cnn", "segmentation", "batch_statistics", "encoder", "lstm"),
        *("bag_of_words", "tied", "branching", "without_rules", "checkpointed"),
    ],
)
def test_both_kernels_over_uneven_batches(name):
    model, inputs = zoo.build(name)
    batches = [inputs(n) for n in (3, 3, 2)]
    kernel = empirical_kernel(model, batches)
    expected = dense_gram(model, batches)
    assert_close(kernel.gram, expected, 1e-10)
    assert_close(kernel.eigenvalues, torch.linalg.eigvalsh(expected), 1e-10)
    assert not kernel.subsampled
    if name != "tied":
        found = empirical_kernel(model, batches, params="last_layer").gram
        assert_close(found, dense_gram(model, batches, zoo.head_names(model)), 1e-10)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("memory", [None, 30_000])
def test_every_schedule_within_a_budget(small, schedule, memory):
    model, x, _ = small
    with forced(schedule), mock.patch.object(gram, "_stacks", wraps=gram._stacks) as passes:
        kernel = empirical_kernel(model, x, batch_size=4, memory=memory)
    assert_close(kernel.gram, dense_gram(model, [x]), 1e-12)
    assert (passes.call_count > 1) == (memory is not None)


def test_batches_that_hold_different_columns_as_rows():
    model, inputs = zoo.build("branching")
    batches = [inputs(3).abs() * sign for sign in (1, -1, 1, -1)]
    with forced("rows"):
        assert_close(empirical_kernel(model, batches).gram, dense_gram(model, batches), 1e-12)


FORMS = {
    "tensors": lambda x, y: (x, y),
    "arrays": lambda x, y: (x.numpy(), y.numpy()),
    "mapping": lambda x, y: {"input": x, "labels": y},
    "tensor data set": TensorDataset,
    "data set": Examples,
    "loader": lambda x, y: DataLoader(Examples(x, y), batch_size=5),
    "list": lambda x, y: list(zip(x.split(5), y.split(5), strict=True)),
    "iterator": lambda x, y: zip(x.split(5), y.split(5), strict=True),
    "one large batch": lambda x, y: [(x, y)],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_whole_and_subsampled(small, form):
    model, x, y = small
    expected, settings = dense_gram(model, [x]), {"noise": 0.3, "precision": 2.0}
    size = 5 if form in list(FORMS)[:5] else None
    whole = empirical_kernel(model, FORMS[form](x, y), "regression", batch_size=size)
    assert_close(whole.gram, expected, 1e-12)
    assert whole.examples.tolist() == torch.arange(22).repeat_interleave(2).tolist()

    some = subsample(model, FORMS[form](x, y), "regression", batch_size=size, max_rows=17)
    rows, chosen = rows_of(some, 2), some.examples[::2]
    assert len(rows) == 16
    assert_close(some.gram, expected[rows][:, rows], 1e-12)
    alone = empirical_kernel(model, (x[chosen], y[chosen]), "regression")
    assert some.free_energy(**settings) == pytest.approx(alone.free_energy(**settings), abs=1e-12)


@pytest.mark.parametrize("name", ["batch_statistics", "centred_on_the_batch"])
@pytest.mark.parametrize("made_here", [False, True])
@pytest.mark.parametrize("examples", [2, 10])
def test_a_subsample_never_splits_batches_whose_examples_interact(name, made_here, examples):
    model, inputs = zoo.build(name)
    x = inputs(18)
    outputs, batches = model(x)[0].numel(), list(x.split(6))
    data, size = (x, 6) if made_here else (batches, None)
    kernel = subsample(model, data, batch_size=size, max_rows=examples * outputs)
    rows = rows_of(kernel, outputs)
    assert len(rows) == examples * outputs
    assert_close(kernel.gram, dense_gram(model, batches)[rows][:, rows], 1e-10)


def test_part_of_a_batch_whose_rows_do_not_fit(small):
    x = small[1]
    model = nn.Sequential(nn.Linear(3, 40), nn.Tanh(), nn.Linear(40, 40), nn.Linear(40, 2))
    kernel = subsample(model, [x], max_rows=20, memory="1MB")
    rows = rows_of(kernel, 2)
    assert_close(kernel.gram, dense_gram(model, [x])[rows][:, rows], 1e-12)


def test_one_example_with_too_many_outputs():
    torch.manual_seed(0)
    model, x = nn.Conv1d(2, 3, 3), torch.randn(4, 2, 12)
    kernel = subsample(model, x, max_rows=7, batch_size=2)
    (example,) = kernel.examples.unique()
    expected = dense_gram(model, [x[example][None]])
    assert kernel.gram.shape == (7, 7)
    assert (kernel.gram.flatten()[:, None] - expected.flatten()).abs().amin(1).max() < 1e-12
    labelled = subsample(model, (x, torch.randint(3, (4, 10))), "classification", max_rows=7)
    assert len(labelled.gram) == 6  # two whole predictions
    with pytest.raises(FastlinError, match="3 classes"):
        empirical_kernel(model, (x, torch.randint(3, (4, 10))), "classification", max_rows=2)


@pytest.mark.parametrize("form", ["tensors", "list"])
def test_the_subsample_follows_the_seed_and_reaches_all_the_data(small, form):
    model, x, y = small
    data, size = FORMS[form](x, y), 5 if form == "tensors" else None

    def drawn(seed):
        settings = {"params": "last_layer", "max_rows": 20, "batch_size": size}
        return subsample(model, data, seed=seed, **settings).examples.tolist()

    draws = [drawn(seed) for seed in range(12)]
    assert drawn(0) == draws[0] != draws[1]
    assert {example for draw in draws for example in draw} == set(range(22))


def test_a_loader_is_read_once_and_may_reuse_its_tensors(small):
    model, x, _ = small
    buffer = torch.empty(2, 3)
    loader = Loader(buffer.copy_(part) for part in x.split(2))
    assert_close(empirical_kernel(model, loader).gram, dense_gram(model, [x]), 1e-12)
    assert loader.taken == 11


def test_sequences_that_come_first_in_the_inputs():
    torch.manual_seed(0)
    model = zoo.Net(lambda m, x: m.head(x.tanh().mean(0)), head=nn.Linear(3, 1))
    batches = [torch.randn(7, n, 3) for n in (2, 3)]
    kernel = empirical_kernel(model, [(x,) for x in batches])
    assert kernel.examples.tolist() == [0, 1, 2, 3, 4]
    assert_close(kernel.gram, dense_gram(model, batches), 1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_model_and_the_generator_are_left_alone(small, dtype):
    model, x, y = small
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), model).train()
    model[0].weight.requires_grad_(False)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        kernel = empirical_kernel(model, (x, y), "regression", dtype=dtype)
    assert_close(kernel.gram, dense_gram(model, [x]), 10 * torch.finfo(dtype).eps)
    assert model.training
    assert [p.requires_grad for p in model.parameters()] == [False] + [True] * 5
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_that_fixes_its_dtype_gets_a_remedy():
    model, x = zoo.Net(lambda m, x: m.head(x.float()), head=nn.Linear(3, 1)), torch.randn(4, 3)
    with pytest.raises(FastlinError, match="pass that as `dtype`"):
        empirical_kernel(model, x)
    assert_close(
        empirical_kernel(model, x, dtype=torch.float32).gram, x.double() @ x.T.double() + 1, 1e-6
    )


def test_a_gradient_that_is_not_finite():
    model = zoo.Net(lambda m, x: (x * m.w).square().sum(1).sqrt(), w=torch.ones(3))
    with pytest.raises(FastlinError, match="NaN or infinite"):
        empirical_kernel(model, [(torch.ones(2, 3),), (torch.zeros(2, 3),)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "ranking"}, "task must be"),
        ({"mean": "prior"}, "mean must be"),
        ({"dtype": torch.bfloat16}, "dtype must be"),
        ({"max_rows": 0}, "max_rows must be"),
        ({"seed": -1}, "seed must be"),
        ({"batch_size": 1.5}, "batch_size must be"),
        ({"params": "nothing"}, "matches no parameter"),
        ({"memory": 100}, "raise `memory`"),
        ({"data": []}, "empty"),
        ({"data": torch.full((2, 3), torch.nan)}, "NaN"),
        ({"data": (torch.ones(4, 3), torch.ones(4, 3))}, "two inputs"),
        ({"data": [torch.ones(4, 3)], "batch_size": 2}, "never split"),
        ({"task": "regression"}, "needs labels"),
    ],
)
def test_bad_input(small, changes, message):
    with pytest.raises(FastlinError, match=message):
        empirical_kernel(**{"model": small[0], "data": small[1]} | changes)


@pytest.mark.parametrize(
    "settings, mixes, expected",
    [
        ({}, False, [70]),
        ({"batch_size": 32}, False, [32, 32, 6]),
        ({"memory": 16e6}, False, [35, 35]),
        ({}, True, [32, 32, 6]),
    ],
)
def test_a_small_model_takes_larger_batches(small, settings, mixes, expected):
    model, x = small[0].double(), torch.randn(70, 3).double()
    if mixes:
        model.insert(1, nn.Softmax(0))
    with mock.patch("fastlin.theory._kernel.gram", wraps=gram.gram) as called:
        kernel = empirical_kernel(model, x, **settings)
    assert [batch.inputs.examples() for batch in called.call_args.args[1]] == expected
    assert_close(kernel.gram, dense_gram(model, x.split(expected)), 1e-10)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support", "ignore:.*subsample")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("most", [70, 41])
def test_sparse_inputs_are_regrouped_and_subsampled(layout, most):
    torch.manual_seed(0)
    model, x = nn.Linear(3, 1).double(), torch.randn(70, 3).double().relu()
    kernel = empirical_kernel(model, x.to_sparse(layout=layout), max_rows=most)
    drawn = x[kernel.examples]
    assert len(drawn) == most
    assert_close(kernel.gram, drawn @ drawn.T + 1, 1e-12)


def test_a_data_set_may_change_its_shape_between_batches():
    class Pooled(nn.Linear):
        def forward(self, x):
            return super().forward(x.mean(1))

    class Lengthening(torch.utils.data.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            return torch.full((2 + index // 32, 3), index / 64, dtype=torch.float64)

    means = (torch.arange(64).double() / 64)[:, None].expand(64, 3)
    kernel = empirical_kernel(Pooled(3, 1).double(), Lengthening())
    assert_close(kernel.gram, means @ means.T + 1, 1e-12)
