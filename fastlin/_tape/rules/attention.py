"""Fused attention. Torch has no tangent for it, and its backward takes one cotangent at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _kernels as kernels
from ..tracking import tracked
from .base import Call, NoRule, Tensors, cast, rule, size
from .generic import Generic


@rule(
    "ScaledDotProductFlashAttention0",
    "ScaledDotProductEfficientAttention0",
    "ScaledDotProductCudnnAttention0",
)
class Attention(Generic):
    generic = False
    interchangeable = True

    def read(self, call: Call) -> None:
        super().read(call)
        if call.saved("dropout_p") or call.used != [0] or any(self.in_shapes[3:]):
            raise NoRule
        self.primals = [call.saved(name) for name in ("query", "key", "value")]
        name = "attn_mask" if hasattr(type(call.node), "_saved_attn_mask") else "attn_bias"
        self.mask = call.saved(name) if hasattr(type(call.node), f"_saved_{name}") else None
        self.causal, scale = call.saved("is_causal"), call.saved("scale")
        self.scale = self.primals[0].shape[-1] ** -0.5 if scale is None else scale
        self.work = 2 * size(self.shape) * self.primals[1].shape[-2]

    def _all_heads(self, t: Tensor) -> Tensor:
        """Grouped-query attention shares each key and value among several heads."""
        repeats = self.shape[-3] // t.shape[-3]
        return t if repeats == 1 else t.repeat_interleave(repeats, -3)

    def pull(self, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        """The kernels take a cotangent in any layout that has each head's entries together."""
        if cotangents[0] is None or cotangents[0].stride(-1) != 1 or 0 in cotangents[0].stride():
            return super().pull(cotangents, wanted)
        each = self._each(cast(cotangents[0], self.out_dtypes[0]).unbind())
        shares = zip(zip(*each, strict=True), wanted, strict=True)
        return [cast(torch.stack(parts), self.dtype) if want else None for parts, want in shares]

    @tracked
    def _each(self, cotangents: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        node, others = self.node, [None] * (len(self.out_shapes) - 1)
        return [node(g, *others) for g in cotangents]

    def push(self, tangents: Tensors) -> Tensors:
        q, k, v = (self._all_heads(t.to(self.dtype)) for t in self.primals)
        dq, dk, dv = (None if t is None else self._all_heads(t) for t in tangents[:3])
        mask = None if self.mask is None else self.mask.to(self.dtype)
        out = kernels.attention_jvp(q, k, v, dq, dk, dv, mask, self.causal, self.scale)
        return [out, *[None] * (len(self.out_shapes) - 1)]


@rule("ScaledDotProductFlashAttentionForCpu0")
class CpuAttention(Attention):
    def read(self, call: Call) -> None:
        super().read(call)
        self.results = [call.saved(name) for name in ("output", "logsumexp")]

    def pull(self, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        g, wide = cotangents[0], kernels.state_dtype(self.dtype)
        if g is None or not kernels.is_compiled("attention_vjp", self.device, wide):
            return super().pull(cotangents, wanted)
        q, k, v = (self._all_heads(t.to(wide)) for t in self.primals)
        out, logsumexp = (t.to(wide) for t in self.results)
        mask = None if self.mask is None else self.mask.to(wide)
        shares = kernels.attention_vjp(
            g.to(wide), q, k, v, out, logsumexp, mask, self.causal, self.scale
        )
        return [
            self._own_heads(share, primal).to(self.dtype) if want else None
            for share, primal, want in zip(shares, self.primals, wanted, strict=False)
        ]

    def _own_heads(self, g: Tensor, primal: Tensor) -> Tensor:
        """The transpose of `_all_heads`."""
        heads = primal.shape[-3]
        return g if g.shape[-3] == heads else g.unflatten(-3, (heads, -1)).sum(-3)
