"""One rule for each family of operation, with its tangent and its transpose side by side."""

from ..._runtime import nodes
from . import (
    activation,
    arithmetic,
    attention,
    conv,
    embedding,
    gradients,
    indexing,
    matmul,
    norm,
    pooling,
    recurrent,
    shape,
)
from .base import RULES, Call, NoRule, Rule
from .generic import Generic, as_real


def is_view(name: str) -> bool:
    return name in RULES and RULES[name].is_view


def rule_for(call: Call) -> Rule:
    """The operation's own rule, or else the one that asks autograd."""
    rule = RULES.get(nodes.name(call.node))
    # A user's autograd.Function may bear any name, so only torch's own nodes are looked up.
    if rule and not (call.custom or call.is_complex) and (rule.many_outputs or call.used == [0]):
        try:
            return rule(call)
        except (NoRule, AttributeError):  # another release of torch may save other things
            pass
    return Generic(call)
