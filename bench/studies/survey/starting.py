"""A whole script in a new interpreter, from its imports to its error bars."""

import subprocess
import sys
from functools import partial

from .feature import Feature, Race

_SETTING = """
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(7, 60), nn.Tanh(), nn.Linear(60, 45), nn.Tanh(), nn.Linear(45, 1))
x, new = torch.randn({rows}, 7), torch.randn(20, 7)
y = x[:, :1].sin()
"""
_OURS = """
import fastlin

scales = dict(prior_std=1.0, noise_std=0.1)
posterior = fastlin.fit(model, (x, y), "regression", params="last_layer", **scales)
print(*posterior.predict(new).variance.flatten().tolist())
"""
_PLAIN = """
with torch.no_grad():
    seen, asked = (nn.functional.pad(model[:-1](t), (0, 1), value=1.0).double() for t in (x, new))
root = torch.linalg.cholesky(seen.T @ seen / 0.1**2 + torch.eye(46))
print(*torch.linalg.solve_triangular(root, asked.T, upper=False).square().sum(0).tolist())
"""
_FLOOR = """
with torch.no_grad():
    model(x), model(new)
"""


def _printed(script: str) -> list[float]:
    return [float(word) for word in subprocess.check_output([sys.executable, "-c", script]).split()]


def _script(rows: int) -> Race:
    setting = _SETTING.format(rows=rows)
    return Race(*(partial(_printed, setting + side) for side in (_OURS, _PLAIN, _FLOOR)))


FEATURES = {
    "script": Feature(
        "a whole script: import, `fit` a last layer, `predict`",
        _script,
        (300, 30_000),
        "rows",
        "the same script with a Cholesky factor",
        "importing torch, and one forward pass",
        "Importing fastlin's own modules, and checking each kernel on its first use.",
    ),
}
