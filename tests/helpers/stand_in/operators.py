"""Torch's rules for an operator on CUDA: what it may mix, when it waits, and where it writes."""

import functools
from typing import NamedTuple

import torch
from torch._C import DisableTorchFunction
from torch.utils._python_dispatch import TorchDispatchMode

from .card import CARD, CPU, EITHER, HOST, put, side_of, tensors_in

_WRITERS = {"index_put", "_index_put_impl", "_unsafe_index_put"}
#: Besides the pointwise ones, these take a number from the host as a tensor with no axes.
_TAKE_NUMBERS = {"fill", "masked_fill", "index_fill", "where", "floor_divide", "rsub"}
#: These read a size, a status or a value from the card.
_WAITING = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount", "histc"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"),
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_lstsq"),
    *("linalg_pinv", "linalg_matrix_exp", "_embedding_bag_backward", "_to_sparse", "_coalesce"),
}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}


class _Kind(NamedTuple):
    name: str
    is_view: bool
    writes: bool
    takes_numbers: bool


@functools.cache
def _kind(op):
    name = op.overloadpacket.__name__.removesuffix("_")
    numbers = torch.Tag.pointwise in op.tags or name in _TAKE_NUMBERS
    view = op.is_view or name in ("_unsafe_view", "set")
    return _Kind(name, view, any(r.alias_info for r in op._schema.returns), numbers)


class Operators(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self._card = card

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch wraps each call, which is slow

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kind, kwargs, asked = _kind(op), kwargs or {}, self._card.asked
        with DisableTorchFunction():
            if kind.is_view:
                return op(*args, **kwargs)
            if (device := kwargs.get("device")) is not None and device.type == "cuda":
                kwargs, asked = kwargs | {"device": CPU}, CARD
            operands = tensors_in((*args, *kwargs.values()))
            sides = [side_of(operand) for operand in operands]
            side = CARD if CARD in sides else HOST if HOST in sides else EITHER
            if side is CARD:
                self._apply_rules(kind, args, kwargs, operands, sides)
            if asked and (device is not None or side is EITHER):
                if kind.name == "_to_copy" and {side, asked} == {HOST, CARD}:
                    self._copy(args[0], kwargs.get("non_blocking"))
                side = asked
            if side is CARD and kwargs.get("generator") is not None:
                self._card.fault(f"{kind.name} on the card has a CPU's generator")
            result = op(*args, **kwargs)
            for made in [result] if type(result) is torch.Tensor else tensors_in((result,)):
                if not kind.writes or side_of(made) is EITHER:
                    put(made, side)
            return result

    def _copy(self, source, non_blocking):
        if source.numel() and (not non_blocking or self._card.capturing):
            self._card.wait("a copy between the host and the card")

    def _apply_rules(self, kind, args, kwargs, operands, sides):
        """For an operator with some operand on the card."""
        card, name = self._card, kind.name
        if name in ("index", "_unsafe_index") or name in _WRITERS:
            self._index(name, *args)
        elif HOST not in sides:
            pass
        elif name == "copy":
            self._copy(args[1], kwargs.get("non_blocking") or any(args[2:]))
        elif name != "is_same_size":
            numbers = all(t.ndim == 0 for t, at in zip(operands, sides, strict=True) if at is HOST)
            written = tensors_in([kwargs.get("out", args[0])] * kind.writes)
            if not (numbers and kind.takes_numbers) or HOST in map(side_of, written):
                card.fault(f"{name} mixes tensors of the host and of the card")
        if name in _WAITING and kwargs.get("output_size") is None:
            card.wait(name)
        elif name in _PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
            card.fault(f"CUDA has no {name} of integers")

    def _index(self, name, target, indices, values=None, accumulate=False, *_):
        indices = [index for index in indices if index is not None]
        number = values is not None and side_of(values) is HOST
        if side_of(target) is HOST or (number and values.ndim):
            self._card.fault(f"{name} mixes tensors of the host and of the card")
        masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
        uploads = HOST in map(side_of, indices)
        fills = number and not accumulate and len(masks) == len(indices) == 1  # as masked_fill
        if uploads or ((masks or number) and not fills):
            self._card.wait(name)
