"""Batches as other libraries make them: named parts, metadata, gaps and labels of no use."""

import functools
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

import fastlin
from fastlin import FastlinError
from tests.helpers import laplace
from tests.helpers.support import assert_close

SCALES = {"params": "all", "prior_std": 0.7, "noise_std": 0.3}


class Calls(nn.Module):
    """A small network, whose subclasses each take its input in another way."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, pixels):
        return self.net(pixels)


class Pair(Calls):
    def forward(self, x, y):
        return self.net(x + y)


class Optional(Calls):
    def forward(self, x, y=0):
        return self.net(x + y)


class Keywords(Calls):
    def forward(self, x, **others):
        return self.net(x + others.get("y", 0))


class Tolerant(Calls):
    def forward(self, x, **_):
        return self.net(x)


class Packed(Calls):
    def forward(self, parts):
        return self.net(parts[0] + parts[1])


class Detector(Calls):
    def forward(self, images, targets=None):
        return self.net(torch.stack(list(images)))


@pytest.fixture
def job():
    net = laplace.network(3)
    x = torch.randn(41, 2, dtype=torch.float64)
    return net, x, net(x).detach() + 0.1 * torch.randn(41, 3, dtype=torch.float64)


def assert_fitted(prediction, net, x, y=None, counted=True):
    """`prediction`, at `x`, is the dense process's of the `counted` outputs there."""
    output, J = laplace.jacobian(net, x)
    kept, J = torch.as_tensor(counted).expand_as(output).flatten(), J.flatten(0, 1)
    K = 0.49 * J @ J.T
    gains = torch.linalg.solve(K[kept][:, kept] + 0.09 * torch.eye(int(kept.sum())), K[kept]).T
    assert_close(prediction.variance.flatten(), K.diagonal() - (gains * K[:, kept]).sum(1), 1e-6)
    shift = 0 if y is None else (gains @ (y - output).flatten()[kept]).view_as(output)
    assert_close(prediction.mean, output + shift, 1e-6)


def examples(**columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return Subset(rows, range(len(rows)))


@pytest.mark.parametrize("key", ["labels", "label", "target", "targets", "y", "price"])
@pytest.mark.parametrize("form", ["whole", "data set", "loader"])
def test_labels_and_a_lone_input_under_any_key(job, key, form):
    net, x, y = job
    data = {"image": x, key: y, "file": [f"{at}.png" for at in range(41)], "idx": torch.arange(41)}
    if form == "data set":
        data = examples(**data, path=[Path("a")] * 41)
    elif form == "loader":
        data = DataLoader(examples(**data, meta=[{"spacing": torch.ones(2)}] * 41), 16)
    named = key if key == "price" else None
    posterior = fastlin.fit(Calls(net), data, "regression", labels=named, **SCALES)
    assert_fitted(posterior.predict(data), net, x, y)


def lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["net.0"]))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, torch.jit.script, lora])
def test_wrapped_models_count_by_their_inner_signature(job, wrap):
    net, x, y = job
    settings = SCALES | {"params": "net.2.*" if wrap is not lora else "*net.2.*"}
    expected = fastlin.fit(net, (x, y), "regression", **SCALES | {"params": "2.*"}).predict(x).mean
    if wrap is torch.compile or wrap is nn.DataParallel:
        settings["params"] = "*net.2.*"
    for kind, data in (
        (Calls, {"image": x, "y": y}),
        (Pair, {"x": x / 4, "y": 3 * x / 4, "target": y}),
    ):
        model = wrap(kind(laplace.network(3)))
        got = fastlin.fit(model, data, "regression", **settings).predict(data).mean
        assert_close(got, expected, 1e-6)


@pytest.mark.parametrize("kind", [Pair, Optional, Keywords])
def test_an_input_is_never_taken_for_labels(job, kind):
    net, x, y = job
    model, inputs = kind(net), {"x": x / 4, "y": 3 * x / 4}
    for data in inputs, examples(**inputs):
        assert_fitted(fastlin.fit(model, data, "classification", **SCALES).predict(data), net, x)
        with pytest.raises(FastlinError, match="labels="):
            fastlin.fit(model, data, "regression")
    posterior = fastlin.fit(model, inputs | {"labels": y}, "regression", **SCALES)
    assert_fitted(posterior.predict(inputs), net, x, y)


def test_keywords_that_forward_ignores_are_not_inputs(job):
    net, x, y = job
    posterior = fastlin.fit(Tolerant(net), {"x": x, "y": y}, "regression", **SCALES)
    assert_fitted(posterior.predict(x), net, x, y)


def test_a_hook_may_take_keywords_that_forward_does_not(job):
    net, x, _ = job
    model, data = Calls(net), {"x": x / 4, "y": 3 * x / 4}
    model.register_forward_pre_hook(lambda _, __, k: ((k["x"] + k["y"],), {}), with_kwargs=True)
    assert_fitted(fastlin.fit(model, data, "classification", **SCALES).predict(data), net, x)


class Subscripts(Calls):
    def forward(self, batch):
        return self.net(batch["left"] + batch["y"])


class Gets(Calls):
    def forward(self, batch, training=False):
        return self.net(batch.get("left") + batch.get("y", 0))


class Annotated(Calls):
    def forward(self, data: dict[str, torch.Tensor]):
        return self.net(sum(data[key] for key in ("left", "right")))


@pytest.mark.parametrize("kind", [Subscripts, Gets, Annotated])
@pytest.mark.parametrize("form", ["whole", "data set", "loader"])
def test_a_forward_that_reads_a_mapping_gets_one(job, kind, form):
    net, x, y = job
    data = {"left": x / 4, "right" if kind is Annotated else "y": 3 * x / 4, "target": y}
    data |= {"batch": torch.arange(41), "file": ["a.png"] * 41}
    data = data if form == "whole" else examples(**data)
    data = DataLoader(data, 16) if form == "loader" else data
    assert_fitted(fastlin.fit(kind(net), data, "regression", **SCALES).predict(data), net, x, y)


def decorated(outer, inner):
    return type("Decorated", (Calls,), {"forward": functools.wraps(inner)(outer)})


@pytest.mark.parametrize("case", ["keyword", "adds", "joins", "hook adds", "hook joins", "ignores"])
def test_what_comes_before_forward_may_change_its_arguments(job, case):
    net, x, y = job
    one, two, parts = Calls.forward, Pair.forward, (x / 4, 3 * x / 4)
    kind, inputs = {
        "keyword": (
            decorated(lambda self, *a, gain=1, **k: one(self, gain * k["pixels"]), one),
            {"pixels": x / 2, "gain": 2 + 0 * x},
        ),
        "adds": (decorated(lambda self, x: two(self, x, x), two), x / 2),
        "joins": (decorated(lambda self, a, b: one(self, a + b), one), parts),
        "hook adds": (Pair, x / 2),
        "hook joins": (Calls, parts),
        "ignores": (Tolerant, {"x": x, "label": x, "target": x}),
    }[case]
    model = kind(net)
    if "hook" in case:
        model.register_forward_pre_hook(lambda _, a: a * 2 if "adds" in case else (a[0] + a[1],))
    posterior = fastlin.fit(model, (inputs, y), "regression", **SCALES)
    assert_fitted(posterior.predict((inputs, None)), net, x, y)


def test_named_labels_may_be_the_input_too():
    net, x = laplace.network(2), torch.randn(30, 2, dtype=torch.float64)
    posterior = fastlin.fit(Calls(net), {"pixels": x}, "regression", labels="pixels", **SCALES)
    assert_fitted(posterior.predict(x), net, x, x)


@pytest.mark.parametrize("kind", [Packed, Pair, Optional])
def test_a_tuple_goes_whole_only_to_a_forward_of_one_argument(job, kind):
    net, x, y = job
    loader = DataLoader(list(zip(zip(x / 4, 3 * x / 4, strict=True), y, strict=True)), 16)
    for data in ((x / 4, 3 * x / 4), y), loader:
        assert_fitted(fastlin.fit(kind(net), data, "regression", **SCALES).predict(data), net, x, y)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (("image", "depth", "label"), "'image', 'depth'.*forward takes 'pixels'.*labels="),
        (("image", "label", "target"), "'label', 'target'.*labels='label'"),
        (("pixels", "label", "weight"), "weights='weight'"),
        (("pixels", "price"), "needs labels.*labels="),
    ],
)
def test_ambiguous_mappings_say_what_to_pass(job, keys, message):
    net, x, _ = job
    with pytest.raises(FastlinError, match=message):
        fastlin.fit(Calls(net), dict.fromkeys(keys, x), "regression")


def test_a_misspelt_key_is_an_error(job):
    net, x, y = job
    data = {"pixels": x, "kind": y.argmax(1)}
    with pytest.raises(FastlinError, match="labels='kin'"):
        fastlin.fit(Calls(net), data, "regression", labels="kin")
    with pytest.raises(FastlinError, match="labels='kin'"):
        fastlin.guard(Calls(net), -x, data, labels="kin")


def test_a_file_keeps_the_key(job, tmp_path):
    net, x, y = job
    first, second = ({"image": x[at], "price": y[at]} for at in (slice(20), slice(20, None)))
    fastlin.fit(net, first, "regression", labels="price", **SCALES).save(tmp_path / "p")
    posterior = fastlin.load(tmp_path / "p", net).update(second)
    assert_fitted(posterior.predict({"image": x, "price": y}), net, x, y)
    noise = posterior.calibrate((-x, y)).noise_std
    assert posterior.calibrate({"image": -x, "price": y}).noise_std == noise != 0.3


def classes(net, count=300):
    x = torch.randn(count, 2, dtype=torch.float64)
    return x, torch.distributions.Categorical(logits=5 * net(x).detach()).sample()


def test_a_guards_file_keeps_the_key(job, tmp_path):
    net, train, _ = job
    (x, y), test = classes(net), classes(net)
    plain = fastlin.guard(net, train, (x, y))
    fastlin.guard(net, {"a": train}, {"a": x, "kind": y}, labels="kind").save(tmp_path / "g")
    guard, named = fastlin.load(tmp_path / "g", net), {"a": test[0], "kind": test[1]}
    assert_close(guard.check(named).probs, plain.check(test).probs, 1e-6)
    assert str(guard.evaluate(named)) == str(plain.evaluate(test))


def with_gaps(y, gaps, form):
    if form == "NA":
        pd = pytest.importorskip("pandas")
        return pd.Series(y.numpy(), dtype="Int64").mask(gaps.numpy())
    if form == "None":
        return [None if gap else int(one) for one, gap in zip(y, gaps, strict=True)]
    y = y.double() if form == "float" else nn.functional.one_hot(y, 3).double()
    y[gaps] = math.nan
    return 0.9 * y + 0.1 / 3 if form == "soft" else y


@pytest.mark.parametrize("form", ["float", "one-hot", "soft", "NA", "None"])
def test_a_classifiers_missing_labels(job, form):
    net, train, _ = job
    (x, y), (new, truth), gaps = classes(net), classes(net), torch.arange(300) % 3 == 0
    labels, full = with_gaps(y, gaps, form), with_gaps(y[~gaps], gaps[~gaps], form)
    posterior = fastlin.fit(net, (x[:30], labels[:30]), "classification", **SCALES)
    assert_fitted(
        posterior.update((x[30:60], labels[30:60])).predict(x[:60]),
        net,
        x[:60],
        None,
        ~gaps[:60, None],
    )
    temperature = posterior.calibrate((x[~gaps], full)).temperature
    assert posterior.calibrate((x, labels)).temperature == pytest.approx(temperature)

    guard, plain = (fastlin.guard(net, train, (x, one)) for one in (labels, y.where(~gaps, -100)))
    assert_close(guard.check(new).probs, plain.check(new).probs, 1e-6)
    expected = plain.evaluate((new, truth.where(~gaps, -100)))
    assert str(guard.evaluate((new, with_gaps(truth, gaps, form)))) == str(expected)


@pytest.mark.parametrize(("task", "outputs"), [("classification", 8), ("multilabel", 2)])
def test_soft_labels_calibrate_to_their_own_temperature(task, outputs):
    net, x = laplace.network(outputs), torch.randn(2000, 2, dtype=torch.float64)
    logits = 6 * net(x).detach()
    soft = logits.softmax(1) if task == "classification" else logits.sigmoid()
    posterior = fastlin.fit(net, x, task).calibrate((x, soft))
    assert (posterior.predict(x).probs - soft).abs().mean() < 0.003


def test_missing_flags(job):
    net, x, y = job
    flags = (y > 0).double().where(counted := torch.rand_like(y) < 0.7, math.nan)
    posterior = fastlin.fit(net, (x[:20], flags[:20]), "multilabel", **SCALES)
    assert_fitted(posterior.update((x[20:], flags[20:])).predict(x), net, x, None, counted)
    temperature = posterior.calibrate((x, flags.nan_to_num(-100))).temperature
    assert posterior.calibrate((x, flags)).temperature == temperature != 1
    assert fastlin.guard(net, (-x, flags), (x, flags), "multilabel").check(x).novelty.all()


UNUSED = {
    "mappings": lambda n: [{"boxes": torch.ones(at % 3, 4), "id": at} for at in range(n)],
    "ragged tensors": lambda n: [torch.ones(at % 3, 4) for at in range(n)],
    "ragged lists": lambda n: [[1] * (at % 3) for at in range(n)],
    "strings": lambda n: ["cat"] * n,
    "padded boxes": lambda n: torch.ones(n, 5, 4).where(torch.rand(n, 5, 1) < 0.5, math.nan),
    "an array": lambda n: np.tile([3, 1, 4, 1, 5, -100, -100], (n, 1)),
}


@pytest.mark.parametrize("kind", list(UNUSED))
def test_a_classifier_ignores_labels_of_no_use(job, kind):
    net, x, _ = job
    labels = UNUSED[kind](41)
    for model, data in (
        (net, (x, labels)),
        (net, Subset(list(zip(x, labels, strict=True)), range(41))),
        (net, examples(image=x, target=labels)),
        (Detector(net), [(x[at : at + 8], labels[at : at + 8]) for at in range(0, 41, 8)]),
    ):
        posterior = fastlin.fit(model, data, "classification", **SCALES)
        assert_fitted(posterior.predict(data), net, x)
        with pytest.raises(FastlinError, match="labels"):
            posterior.calibrate(data)
        with pytest.raises(FastlinError, match="labels"):
            fastlin.fit(model, data, "regression")
    assert fastlin.guard(net, (x, labels), -x).check(x).novelty.all()
    with pytest.raises(FastlinError, match=r"held_out.*labels"):
        fastlin.guard(net, x, (-x, labels))


def test_a_detectors_images_stay_together_however_few(job):
    net, x, _ = job
    images, boxes = tuple(x), tuple(UNUSED["mappings"](41))
    data = [(images[a:b], boxes[a:b]) for a, b in ((0, 38), (38, 40), (40, 41))]
    posterior = fastlin.fit(Detector(net), data, "classification", **SCALES)
    assert_fitted(posterior.predict(data), net, x)


@pytest.mark.parametrize(
    ("kind", "second"),
    [
        (Pair, lambda x: x),
        (Pair, lambda x: x[:, 0]),
        (Optional, lambda x: torch.cat((x, x), 1)),
        (Optional, lambda x: ["a caption"] * len(x)),
        (Calls, lambda x: x),
    ],
)
def test_a_misplaced_input_is_not_ignored(job, kind, second):
    net, x, _ = job
    with pytest.raises(FastlinError, match=r"two inputs as \(\(x1, x2\), None\)"):
        fastlin.fit(kind(net), (x, second(x)), "classification")


def test_a_hugging_face_detectors_batches():
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    sizes |= {"image_size": [16, 16], "patch_size": 8, "num_detection_tokens": 4}
    model = transformers.YolosForObjectDetection(transformers.YolosConfig(hidden_size=8, **sizes))
    images, boxes = torch.randn(9, 3, 16, 16), map(transformers.BatchFeature, UNUSED["mappings"](9))
    data = examples(pixel_values=images, labels=list(boxes))
    posterior, plain = (fastlin.fit(model, one, "classification") for one in (data, images))
    assert_close(posterior.predict(data).variance, plain.predict(images).variance.double(), 1e-5)
    with pytest.raises(FastlinError, match="list of mappings"):
        posterior.calibrate(data)
