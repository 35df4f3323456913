"""A prediction whose labels follow the distribution that `task` gives."""

from torch import Tensor

from .._likelihood import FunctionTask, Predictive
from .._runtime.arguments import real
from .label_roots import few_together, roots_of
from .prediction import Prediction


class FunctionPrediction(Prediction):
    """`mean`, `variance` and `samples` are of the network's outputs, and the rest of the labels."""

    _likelihood: FunctionTask

    def _predictive(self) -> Predictive:
        self._likelihood.require_unchanged(self.output)
        roots = self._read("variance", roots_of, self._moments, self._likelihood)
        return Predictive(self._likelihood.function, self.output, roots)

    @property
    def predictive_mean(self) -> Tensor:
        return self._predictive().moments()[0]

    @property
    def predictive_variance(self) -> Tensor:
        return self._predictive().moments()[1]

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        tail, predictive = (1 - real("level", level, fraction=True)) / 2, self._predictive()
        return predictive.quantile(tail), predictive.quantile(1 - tail)

    @property
    def probs(self) -> Tensor:
        likelihood = self._likelihood
        likelihood.require_classes()
        link = likelihood.plain_link
        if link is None or link.axis is None or few_together(likelihood, self.output):
            return self._predictive().probs()
        return self._over_logits("average").movedim(link.axis, -1)
