"""The three decisions, on simulated scores whose truth is known."""

import math
import re

import pytest
import torch
from scipy.optimize import minimize_scalar
from torch import nn
from torch.nn.functional import cross_entropy

from fastlin import FastlinError
from fastlin._guard import Thresholds, Verdict
from fastlin._guard.ties import Ties


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def draw(count, classes=4, sharpness=4.0):
    """An overconfident model's logits, novelties, and labels."""
    truth = sharpness * torch.randn(count, classes)
    return 2 * truth, torch.rand(count) ** 2, torch.multinomial(truth.softmax(1), 1)[:, 0]


def sentences(count, longest=12):
    """Padded sentences whose tokens are copies. Long ones are harder, and more novel."""
    lengths = torch.randint(1, longest + 1, (count,))
    truth = (7 - 5 * lengths / longest)[:, None] * torch.randn(count, 3)
    novelty = (torch.rand(count) + lengths / longest) / 2
    labels = torch.multinomial(truth.softmax(1), 1)[:, 0]
    spread = [t[:, None].expand(count, longest, *t.shape[1:]) for t in (truth, novelty, labels)]
    return *spread, torch.arange(longest) < lengths[:, None]


def fit_sentences(count):
    logits, novelty, labels, mask = sentences(count)
    return Thresholds.fit(logits[mask], novelty[mask], labels[mask], mask.nonzero()[:, 0])


def covered(sets, labels):
    return sets.gather(-1, labels[..., None])[..., 0]


def limit_error(thresholds, verdict, labels, rate):
    """The share of inputs that are accepted, and the share of mistakes among them."""
    accepted = thresholds.accepts(rate, verdict.risk, verdict.novelty) & verdict.mask
    mistakes = (verdict.label != labels)[accepted].sum()
    return float(accepted.sum() / verdict.mask.sum()), float(mistakes / accepted.sum().clamp_min(1))


@pytest.mark.parametrize("count", [1, 2, 7, 64, 1000, 16384, 16385, 100_000])
def test_p_value_is_the_rank(count):
    held, new = torch.randint(5000, (count,)) / 5000, torch.randint(-5, 5005, (300,)) / 5000
    exact = (1 + (held >= new[:, None]).sum(1)) / (1 + count)
    found = Verdict(Thresholds.fit(None, held), None, new).p_value
    assert (found >= exact).all() and (found <= exact * (1 if count <= 16384 else 1.002)).all()


def test_false_alarms_and_coverage_are_exact():
    logits, novelty, labels = draw(4000, sharpness=1.5)
    found = []
    for _ in range(150):
        verdict = Verdict(Thresholds.fit(*draw(39, sharpness=1.5)), logits, novelty)
        missed = ~covered(verdict.prediction_set(0.9), labels)
        found.append([verdict.unfamiliar(0.05).float().mean(), missed.float().mean()])
    alarms, misses = torch.tensor(found).mean(0)
    assert alarms == pytest.approx(0.05, abs=0.008) and misses == pytest.approx(0.1, abs=0.012)


def test_a_left_out_example_is_flagged_at_most_as_often_as_promised():
    """Leaving out each example in turn gives the expectation with no sampling error."""
    logits, novelty, labels, mask = sentences(30)
    novelty = novelty + 0.01 * torch.rand(novelty.shape)
    flagged = missed = 0
    for left in range(30):
        rest = mask & (torch.arange(30) != left)[:, None]
        thresholds = Thresholds.fit(logits[rest], novelty[rest], labels[rest], rest.nonzero()[:, 0])
        verdict = Verdict(thresholds, logits, novelty, mask)
        flagged += verdict.unfamiliar(0.2)[left].sum()
        missed += (mask & ~covered(verdict.prediction_set(0.9), labels))[left].sum()
    assert 0.2 * mask.sum() - 12 <= flagged <= 0.2 * mask.sum()
    assert 0.1 * mask.sum() - 12 <= missed <= 0.1 * mask.sum()


def test_accepted_bounds_the_error_and_accepts_most_of_what_it_could():
    logits, novelty, labels = draw(20_000)
    found = []
    for _ in range(60):
        thresholds = Thresholds.fit(*draw(2000))
        verdict = Verdict(thresholds, logits, novelty)
        found.append(limit_error(thresholds, verdict, labels, 0.1))
    share, error = torch.tensor(found).T
    wrong = (verdict.label != labels)[verdict.risk.argsort()]
    possible = (wrong.cumsum(0) <= 0.1 * torch.arange(1, 20_001)).float().mean()
    assert (error > 0.1).float().mean() <= 0.15 and share.mean() > 0.8 * possible


@pytest.mark.parametrize("rate", [0.1, 0.3, 0.9])
def test_a_generous_error_rate_does_not_accept_unfamiliar_inputs(rate):
    logits, _, labels = draw(3000)
    thresholds = Thresholds.fit(logits, torch.randn(3000).exp() / 100, labels)
    sure, novelty = torch.tensor([[50.0, 0, 0, 0]]).expand(2000, 4), torch.randn(2000).exp() / 20
    verdict = Verdict(thresholds, sure, novelty)
    accepted, flagged = verdict.accepted(rate), verdict.unfamiliar(0.05)
    assert flagged.float().mean() > 0.4 and accepted.float().mean() > 0.3
    assert (accepted & flagged).float().mean() < 0.06
    assert not (accepted & verdict.unfamiliar(0.03)).any()


def test_accepted_makes_the_most_of_few_examples():
    logits, novelty, labels = draw(20_000, sharpness=20)
    found = []
    for _ in range(100):
        thresholds = Thresholds.fit(*draw(600, sharpness=20))
        found.append(limit_error(thresholds, Verdict(thresholds, logits, novelty), labels, 0.02))
    share, error = torch.tensor(found).T
    assert (error > 0.02).float().mean() <= 0.1 and share.mean() > 0.48  # 0.86 could be accepted


def with_blanks(count, share):
    """A `share` of the inputs are one that is novel, and of which the model is wrongly sure."""
    logits, novelty, labels = draw(count, sharpness=10)
    blank = torch.rand(count) < share
    logits[blank], novelty[blank] = torch.tensor([4.0, 0, 0, 0]), 0.95
    return logits, novelty, labels.where(~blank, torch.randint(4, (count,))), ~blank


def with_leaks(count, share):
    """A `share` of the inputs are training ones, which are familiar and never wrong."""
    logits, novelty, labels = draw(count, sharpness=10)
    new = torch.rand(count) >= share
    return logits, novelty * new, labels.where(new, logits.argmax(1)), new


@pytest.mark.parametrize(
    ("source", "later"), [(with_blanks, 0.3), (with_blanks, 0), (with_leaks, 0)]
)
def test_guarantees_hold_whether_or_not_repeats_recur(source, later):
    logits, novelty, labels, _ = source(20_000, later)
    found = []
    for _ in range(20):
        *held_out, new = source(3000, 0.3)
        thresholds = Thresholds.fit(*held_out, new=new)
        verdict = Verdict(thresholds, logits, novelty)
        missed = ~covered(verdict.prediction_set(0.95), labels)
        shares = verdict.unfamiliar(0.1).float().mean(), missed.float().mean()
        found.append([*shares, *limit_error(thresholds, verdict, labels, 0.05)])
    alarms, misses, share, error = torch.tensor(found).T
    assert alarms.mean() < 0.105 and misses.mean() < 0.053
    assert (error > 0.05).sum() <= 3 and share.mean() > 0.4


def test_leaks_change_no_threshold():
    logits, novelty, labels, new = with_leaks(3000, 0.5)
    leaky = Thresholds.fit(logits, novelty, labels, new=new)
    assert repr(leaky) == repr(Thresholds.fit(logits[new], novelty[new], labels[new]))


def test_guarantees_hold_for_scores_that_take_few_values():
    def coarse(count):
        logits, novelty, labels = draw(count, 3, sharpness=6)
        return (logits / 4).round(), (3 * novelty).round() / 3, labels

    logits, novelty, labels = coarse(20_000)
    found = []
    for _ in range(40):
        thresholds = Thresholds.fit(*coarse(1000))
        verdict = Verdict(thresholds, logits, novelty)
        missed = ~covered(verdict.prediction_set(0.95), labels)
        shares = verdict.unfamiliar(0.2).float().mean(), missed.float().mean()
        found.append([*shares, *limit_error(thresholds, verdict, labels, 0.05)])
    alarms, misses, share, error = torch.tensor(found).T
    assert 0.05 < alarms.mean() <= 0.2 and 0.01 < misses.mean() <= 0.05
    assert (error > 0.05).sum() <= 5 and share.mean() > 0.5


def test_accepted_seldom_passes_a_model_that_is_just_too_bad():
    """With mistakes that no score finds, every limit is unsound."""
    passed = 0
    for _ in range(200):
        logits, novelty, _ = draw(300, 2)
        labels = logits.argmax(1) ^ (torch.rand(300) < 0.101)
        passed += Thresholds.fit(logits, novelty, labels).risk_limit(0.1) > -math.inf
    assert 1 <= passed <= 20


def test_accepted_survives_mistakes_among_the_safest():
    logits, novelty, _ = draw(1000)
    labels = logits.argmax(1)
    safest = Verdict(Thresholds.fit(logits, novelty), logits, novelty).risk.argsort()[:5]
    labels[safest] = (labels[safest] + 1) % 4
    verdict = Verdict(Thresholds.fit(logits, novelty, labels), logits, novelty)
    assert verdict.accepted(0.02).float().mean() > 0.92


def test_accepted_holds_for_tokens_that_are_copies():
    logits, novelty, labels, mask = sentences(4000)
    found = []
    for _ in range(12):
        thresholds = fit_sentences(1500)
        verdict = Verdict(thresholds, logits, novelty, mask)
        found.append(limit_error(thresholds, verdict, labels, 0.15))
    share, error = torch.tensor(found).T
    assert (error > 0.15).sum() <= 1 and share.mean() > 0.5


def test_more_errors_allowed_accepts_more_but_never_the_far_off():
    thresholds = Thresholds.fit(*draw(3000))
    limits = [thresholds.risk_limit(rate / 100) for rate in range(1, 100)]
    assert limits == sorted(limits) and limits[5] < limits[-1]
    assert not Verdict(thresholds, torch.tensor([[50.0, 0, 0, 0]]), torch.tensor([9.0])).accepted(
        0.9
    )


@pytest.mark.parametrize(
    ("decision", "level"), [("unfamiliar", 0.01), ("prediction_set", 0.99), ("accepted", 0.02)]
)
def test_too_few_examples_says_how_many(decision, level):
    def decide(count):
        logits, novelty, _ = draw(count)
        verdict = Verdict(Thresholds.fit(logits, novelty, logits.argmax(1)), logits, novelty)
        return getattr(verdict, decision)(level)

    with pytest.raises(FastlinError, match="this guard has 30") as caught:
        decide(30)
    needed = int(re.search(r"at least (\d+)", str(caught.value))[1])
    if decision == "accepted":
        assert needed < 6 / level and all(decide(needed).float().mean() > 0.8 for _ in range(5))
    else:
        assert needed == 99 and decide(99).shape[0] == 99


def test_a_bad_model_has_nothing_accepted():
    logits, novelty, labels = draw(1000, sharpness=0.1)
    with pytest.warns(RuntimeWarning, match="Nothing is accepted"):
        assert (
            not Verdict(Thresholds.fit(logits, novelty, labels), logits, novelty).accepted().any()
        )


@pytest.mark.parametrize("level", [0, 1, -0.1, math.nan, "0.1", True])
@pytest.mark.parametrize("decision", ["unfamiliar", "prediction_set", "accepted"])
def test_bad_levels(decision, level):
    logits, novelty, labels = draw(20)
    with pytest.raises(FastlinError, match="must be"):
        getattr(Verdict(Thresholds.fit(logits, novelty, labels), logits, novelty), decision)(level)


@pytest.mark.parametrize("classes", [2, 1000])
def test_probs_are_at_the_best_temperature(classes):
    logits, novelty, labels = draw(500, classes)
    probs = Verdict(Thresholds.fit(logits, novelty, labels), logits, novelty).probs
    best = minimize_scalar(
        lambda t: float(cross_entropy(logits.double() / t, labels)), bounds=(0.1, 10)
    )
    assert -covered(probs, labels).log().mean() == pytest.approx(best.fun, abs=1e-5)


def test_one_logit_is_two_classes():
    logits, novelty, labels = draw(600, 2)
    one = logits.diff(dim=1)
    a, b = (Verdict(Thresholds.fit(z, novelty, labels), z, novelty) for z in (one, logits))
    torch.testing.assert_close((a.label, a.probs, a.risk), (b.label, b.probs, b.risk))
    assert a.prediction_set(0.98).equal(b.prediction_set(0.98))


def test_a_saturated_softmax_still_ranks():
    logits, _, labels = draw(2000, 2)
    logits, novelty = 100 * logits, torch.ones(2000)
    verdict = Verdict(Thresholds.fit(logits, novelty, labels), logits, novelty)
    assert not verdict.unfamiliar().any() and len(verdict.risk.unique()) > 500
    assert covered(verdict.prediction_set(0.97), labels).float().mean() < 0.975
    assert verdict.accepted(0.05).float().mean() > 0.6


def test_rounding_does_not_break_ties():
    logits, novelty = torch.tensor([3.0, 0]).expand(500, 2), torch.full((500,), 0.3)
    thresholds = Thresholds.fit(logits, novelty, torch.zeros(500))
    verdict = Verdict(thresholds, logits * (1 - 2e-7), novelty * (1 + 2e-7))
    assert not verdict.unfamiliar().any() and verdict.accepted().all()


def test_rounding_does_not_get_a_common_input_accepted():
    """It is a third of the data, and the model is sure of it but only guesses."""
    logits, novelty, labels = draw(3000, 2, sharpness=8)
    logits, blank = logits - logits.mean(1, keepdim=True), torch.arange(3000) % 3 == 0
    novelty[blank], labels[blank] = 0.1, torch.randint(2, (1000,))
    ties = Ties.of(eps := torch.finfo(torch.bfloat16).eps, torch.zeros_like(blank))
    for size in torch.linspace(4, 6, 15):
        logits[blank] = size * torch.tensor([1.0, -1])
        thresholds = Thresholds.fit(logits, novelty, labels, ties=ties)
        accepted = Verdict(thresholds, logits * (1 + 2 * eps), novelty).accepted(0.05)
        assert accepted.any() and not accepted[blank].any()


def test_classes_that_are_masked_or_never_predicted():
    logits, novelty, labels = draw(2000, 5)
    logits[:, 3], logits[:, 4] = logits[:, 3] - 100, -math.inf
    labels[labels == 4] = 0
    thresholds = Thresholds.fit(logits[:1000], novelty[:1000], labels[:1000])
    verdict = Verdict(thresholds, logits[1000:], novelty[1000:])
    sets = verdict.prediction_set(0.9)
    assert covered(sets, labels[1000:]).float().mean() > 0.87 and not sets[:, 4].any()
    assert verdict.risk.isfinite().all() and verdict.probs.isfinite().all()


def test_scores_that_are_not_finite():
    thresholds = Thresholds.fit(*draw(1000))
    logits, novelty, _ = draw(6)
    logits[0, 1], logits[1, 2], logits[2] = math.nan, math.inf, -math.inf
    novelty[3:] = torch.tensor([math.nan, math.inf, -math.inf])
    verdict = Verdict(thresholds, logits, novelty)
    assert verdict.unfamiliar().all() and verdict.prediction_set().all()
    assert not verdict.accepted(0.5).any()
    for rows in (slice(3), slice(3, 6)):
        with pytest.raises(FastlinError, match="NaN or infinite on 3"):
            Thresholds.fit(logits[rows], novelty[rows])


def test_padding_changes_nothing():
    thresholds = fit_sentences(300)
    logits, novelty, _, mask = sentences(20)
    logits = logits.masked_fill(~mask[..., None], math.nan)
    verdict = Verdict(thresholds, logits, novelty.masked_fill(~mask, math.nan), mask)
    for decided in (verdict.unfamiliar(), verdict.accepted(0.5), verdict.prediction_set()):
        assert not decided[~mask].any()
    assert (verdict.label[~mask] == -100).all() and not verdict.probs[~mask].any()
    at = int(mask.sum(1).argmin())
    alone = Verdict(thresholds, logits[at, mask[at]][None], novelty[at, mask[at]][None])
    assert alone.p_value[0].equal(verdict.p_value[at, mask[at]])


def test_what_is_missing_is_named():
    logits, novelty, labels = draw(100)
    unlabelled = Verdict(Thresholds.fit(logits, novelty, labels * 0 - 100), logits, novelty)
    regression = Verdict(Thresholds.fit(None, novelty), None, novelty)
    assert unlabelled.unfamiliar().equal(regression.unfamiliar())
    assert unlabelled.label.equal(logits.argmax(1)) and unlabelled.risk.isfinite().all()
    for read in (lambda v: v.probs, Verdict.accepted, Verdict.prediction_set):
        with pytest.raises(FastlinError, match="needs labels"):
            read(unlabelled)
        with pytest.raises(FastlinError, match="classification"):
            read(regression)
    labels[5:] = -100
    with pytest.raises(FastlinError, match=r"9 labelled .* has 5\b"):
        Verdict(Thresholds.fit(logits, novelty, labels), logits, novelty).prediction_set()


class Deciding(nn.Module):
    def __init__(self, thresholds):
        super().__init__()
        self.thresholds = thresholds

    def forward(self, logits, novelty, mask=None):
        v = Verdict(self.thresholds, logits, novelty, mask)
        decisions = v.unfamiliar(0.1), v.prediction_set(0.95), v.accepted(0.3)
        return v.label, v.probs, v.p_value, v.risk, *decisions


@pytest.mark.parametrize("count", [1, 2, 500])
@pytest.mark.parametrize("given", [0, 1, 2])
def test_state_is_complete(count, given):
    logits, novelty, labels = draw(count)
    saved = Thresholds.fit(logits if given else None, novelty, labels if given == 2 else None)
    assert repr(Thresholds.from_state_dict(saved.state_dict())) == repr(saved)


def test_onnx_runtime_agrees():
    module = Deciding(fit_sentences(300)).eval()
    logits, novelty, _, mask = sentences(50)
    logits, novelty = logits.clone(), novelty.clone()
    logits[0, 0, 0], novelty[1, 0], logits[2, :, 0] = math.nan, math.nan, -math.inf
    example = tuple(t[:5, :7].contiguous() for t in (logits, novelty, mask))
    free = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * 3
    program = torch.export.export(module, example, dynamic_shapes=free)
    found = torch.onnx.export(program, verbose=False)(logits, novelty, mask)
    torch.testing.assert_close(tuple(found), module(logits, novelty, mask), equal_nan=True)
