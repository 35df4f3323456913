"""Finding the hooks that the user has put on a model."""

from typing import Any

from torch import nn
from torch.nn.modules import module as every

#: Where hooks come from that only compute on tensors, such as a weight's norm or its pruning, or
#: that Hugging Face keeps on a model to gather outputs.
_LIBRARIES = "torch.nn.", "transformers.utils.", "transformers.modeling_utils"


def _is_users(hook: Any) -> bool:
    return not (getattr(hook, "__module__", None) or "").startswith(_LIBRARIES)


class Hooks:
    """A model's tables of hooks, which are quick to look through again."""

    def __init__(self, model: nn.Module) -> None:
        """A model's own backward hooks are left out, since `eval_context` removes them."""
        shared = every._global_forward_pre_hooks, every._global_forward_hooks
        shared += every._global_backward_pre_hooks, every._global_backward_hooks  # type: ignore[assignment]
        self._tables = [("every module", table) for table in shared]
        for name, module in model.named_modules():
            owner = f"layer {name!r}" if name else "the model"
            self._tables += (owner, module._forward_pre_hooks), (owner, module._forward_hooks)

    def first(self) -> str | None:
        """What has a hook of the user's at present, in words; or None."""
        found = (
            owner for owner, table in self._tables if table and any(map(_is_users, table.values()))
        )
        return next(found, None)
