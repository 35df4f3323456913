"""The offsets that some sketches stand for, as a state that is never written out whole."""

from torch import Tensor

from .. import _kernels as kernels
from .._runtime.scratch import fits, require_scratch
from .._tape import Layout, Scratch, Weight
from .._tape.rules import Rule
from .._tape.rules.embedding import Embedding
from .sketch_matrix import SketchMatrix, unfolded


class Expansion(Scratch):
    """`sketches` (T, k) times `matrix`. A parameter is made when it is read, and is not kept."""

    def __init__(self, matrix: SketchMatrix, sketches: Tensor) -> None:
        super().__init__(len(sketches), sketches.dtype, sketches.device)
        self._matrix, self._ring = matrix, matrix.ring(sketches)

    def part(self, columns: range) -> Tensor:
        what = f"One sample of a parameter with {len(columns):,} entries"
        require_scratch(len(columns) * self.dtype.itemsize, what, "Choose fewer parameters")
        return self._matrix.rows(self._ring, columns).flatten(1)

    def share(self, rule: Rule, slot: int, weight: Weight) -> Tensor | None:
        """A table gives only the rows that are read. A folded layer multiplies folded inputs."""
        hashes = self._matrix.hashes(self.device, rule.dtype)[weight.columns]
        whole = Weight.whole(weight.columns.start, hashes[0].sides[:2])
        if isinstance(rule, Embedding) and weight == whole:
            rows = self._matrix.rows(self._ring, weight.columns, rule.ids).to(rule.dtype)
            rows.masked_fill_((rule.ids == rule.padding)[:, None], 0)
            return rows.view(len(rows), *rule.shape)
        entries = sum(one.sides.folded_height * one.sides.folded_width for one in hashes)
        pays = rule.folded_from * entries <= len(weight.columns) and not hashes[0].stacked
        matrix = rule.matrix(slot, weight, Layout(0)) if pays else None
        copies = 3 * rule.work // rule.channels * rule.dtype.itemsize if matrix else 0  # of inputs
        if matrix not in (whole, whole.transposed()) or not fits(copies, 0):
            return None
        inputs, total = rule.inputs(Layout(0), 1)[0], None
        for sides, out_signs, in_signs, shifts in hashes:
            small = self._ring.unfold(1, sides.folded_width, 1)[:, shifts[: sides.folded_height]]
            if matrix == whole:
                small = small.mT
            else:
                out_signs, in_signs = in_signs, out_signs
            folded = kernels.folded(inputs * in_signs, small.shape[1])
            total = unfolded(kernels.shared_right(folded, small.to(rule.dtype)), out_signs, total)
        assert total is not None
        return rule.from_positions(total)
