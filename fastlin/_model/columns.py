"""Which parameters are sampled, and their columns in the state."""

import difflib
import math
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import accumulate

import torch
from torch import Tensor, nn

from .._runtime.errors import FastlinError

Params = str | nn.Module | Tensor | Iterable[str | nn.Module | Tensor]
#: The attributes under which `torch.compile`, `DataParallel`, DDP and activation checkpointing
#: hold the module that they wrap.
_WRAPPED = "_orig_mod", "module", "_checkpoint_wrapped_module"


def _unwrapped(name: str, wrapped: Iterable[str] = _WRAPPED) -> str:
    """A parameter's name without the parts that wrappers add to it."""
    return ".".join(part for part in name.split(".") if part not in wrapped)


def own_names(model: nn.Module, saved: list[str]) -> list[str]:
    """The model's names for the parameters that were `saved`, perhaps under other wrappers."""
    names = [name for name, _ in model.named_parameters()]
    if set(saved) <= set(names):
        return saved
    bare = [*map(_unwrapped, saved)]
    wanted = set(bare)
    found = [name for name in names if _unwrapped(name) in wanted]
    if [*map(_unwrapped, found)] != bare:
        raise FastlinError(
            "The model does not have the parameters that this posterior was fitted for, such as "
            f"{saved[0]!r}. Pass the model itself, not a wrapper of your own or a part of it."
        )
    return found


def is_quantised(tensor: Tensor) -> bool:
    """Whether a tensor holds codes for its values, though it may pose as floating-point."""
    if type(tensor) in (Tensor, nn.Parameter):
        return tensor.is_quantized or (tensor.itemsize == 1 and tensor.is_floating_point())
    parts = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    inner = [getattr(tensor, name) for name in parts]
    return any(is_quantised(t) or t.dtype in (torch.int8, torch.uint8, torch.int32) for t in inner)


def is_continuous(tensor: Tensor) -> bool:
    """Whether the entries are real or complex floating-point numbers, and not quantised."""
    return (tensor.is_floating_point() or tensor.is_complex()) and not is_quantised(tensor)


class Columns:
    """The chosen parameters in `named_parameters()` order, each row-major, tied ones once.

    A complex entry takes two columns, its real part and then its imaginary part.
    """

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        wanted = set(names)
        chosen = {name: p for name, p in model.named_parameters() if name in wanted}
        self.names, self.parameters = list(chosen), list(chosen.values())
        for name in (name for name, p in chosen.items() if p.layout != torch.strided):
            raise FastlinError(
                f"The parameter {name} is sparse, and cannot be sampled. Leave it out of `params`, "
                "or hold its values as a dense parameter."
            )
        #: Each parameter's shape, with a last axis of 2 if it is complex.
        self.shapes = [(*p.shape, *[2] * p.is_complex()) for p in self.parameters]
        *self.starts, self.n_params = accumulate(map(math.prod, self.shapes), initial=0)
        kinds = nn.Embedding, nn.EmbeddingBag
        looked_up = {id(p) for m in model.modules() if isinstance(m, kinds) for p in m.parameters()}
        #: The places among them of embeddings' tables.
        self.tables = [at for at, p in enumerate(self.parameters) if id(p) in looked_up]

    def layers(self) -> list[int]:
        """Number each parameter's layer, for a sketch that gives all layers the same say.

        A layer is a matrix, a filter bank or a table, with its bias. All other vectors, such as
        those of normalisations, make up one layer, lest their number outvote the matrices. If
        there are only vectors, each module's are a layer.
        """
        matrices = {
            name
            for name, p in zip(self.names, self.parameters, strict=True)
            if p.squeeze().ndim > 1 or (p.ndim > 1 and name.endswith("weight"))
        }

        def layer(name: str) -> str | None:
            module, dot, own = name.rpartition(".")
            weight = module + dot + own.replace("bias", "weight")
            if not matrices:
                return module
            return name if name in matrices else weight if weight in matrices else None

        numbers: dict[str | None, int] = {}
        return [numbers.setdefault(layer(name), len(numbers)) for name in self.names]

    @classmethod
    def of(cls, model: nn.Module, parameters: Iterable[Tensor]) -> "Columns":
        ids = set(map(id, parameters))
        return cls(model, (name for name, p in model.named_parameters() if id(p) in ids))


def _matching(model: nn.Module, pattern: str) -> list[Tensor]:
    """The parameters that a name or a glob matches, by any of their names or their module's."""
    named = dict(model.named_parameters(remove_duplicate=False))

    def matches(name: str, glob: str) -> bool:
        return name == glob or fnmatchcase(name, glob) or fnmatchcase(name, glob + ".*")

    found: list[Tensor] = [
        parameter
        for name, parameter in named.items()
        if matches(name, pattern) or matches(_unwrapped(name, _WRAPPED[:1]), pattern)
    ]
    # An ordinary layer may be called "module" too, so that part is dropped only as a last resort.
    found = found or [p for n, p in named.items() if matches(_unwrapped(n), _unwrapped(pattern))]
    if not found:
        close = difflib.get_close_matches(pattern, named, cutoff=0.5) or list(named)[-3:]
        raise FastlinError(
            f"params={pattern!r} matches no parameter. Use 'all', 'last_layer', 'trainable', or "
            f"names or globs from model.named_parameters(), such as {', '.join(map(repr, close))}."
        )
    return found


def _selected(model: nn.Module, item: object, own: set[int]) -> list[Tensor]:
    """`own` has the `id` of each of the model's parameters."""
    if isinstance(item, str):
        return _matching(model, item)
    if not isinstance(item, nn.Module | Tensor):
        raise FastlinError(f"params takes names, modules or parameters, not {item!r}.")
    found: list[Tensor] = [item] if isinstance(item, Tensor) else list(item.parameters())
    if not found or not set(map(id, found)) <= own:
        raise FastlinError(
            f"The {type(item).__name__} given in params has no parameters, or is not part of this "
            "model. Pass one of the model's own modules or parameters."
        )
    return found


def choose(model: nn.Module, params: Params) -> list[str] | None:
    """The chosen parameters' names, or None for the last layer, which takes a pass to find."""
    keyword = params if isinstance(params, str) else None
    if keyword == "last_layer":
        return None
    named = dict(model.named_parameters())
    if keyword in ("all", "trainable"):
        found: list[Tensor] = [p for p in named.values() if keyword == "all" or p.requires_grad]
    else:
        several = isinstance(params, Iterable) and not isinstance(params, str | nn.Module | Tensor)
        items, own = params if several else [params], set(map(id, named.values()))
        found = [p for item in items for p in _selected(model, item, own)]  # type: ignore[union-attr]
    ids = {id(p) for p in found if is_continuous(p) and p.numel()}
    if not (names := [name for name, p in named.items() if id(p) in ids]):
        raise FastlinError(
            f"params={params!r} selects no floating-point parameter. Use 'all', 'last_layer' or "
            "names; 'trainable' needs parameters with requires_grad=True."
        )
    return names
