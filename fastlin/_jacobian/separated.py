"""The backward passes that rows and factored layers share: one for each output of the model."""

from dataclasses import replace

import torch
from torch import Tensor

from .._kernels import Segments
from .._runtime import memory
from .._tape import Layout, Op, Separation, Site, Tape, Weight, untracked
from .._tape.rules.embedding import Embedding
from .factored import Linear, Local, Lookup
from .rows import RowBuffer, Rows
from .term import Term


def factors(
    op: Op, slot: int, layout: Layout, g: Tensor | None, examples: int
) -> Linear | Lookup | None:
    """The operand's share as a term of its own, if it is a linear layer's or a table's."""
    rule, weight = op.rule, op.inputs[slot]
    if not isinstance(weight, Weight) or g is None:
        return None
    if matrix := rule.matrix(slot, weight, layout):
        return Linear(matrix, rule.by_position(g, layout, examples), rule.inputs(layout, examples))
    if isinstance(rule, Embedding) and layout.axis < g.ndim - 2:
        if weight.stride == (weight.shape[1], 1):
            ids = layout.split(rule.ids.view(1, *rule.shape[:-1]), examples)[0].flatten(1)
            return Lookup(weight, layout.split(g, examples).flatten(2, -2), ids, rule.padding)
    return None


def separated(
    tape: Tape,
    separation: Separation,
    sites: list[Site],
    in_rows: frozenset[range],
    segments: Segments,
    budget: int,
    output: Tensor,
    buffer: RowBuffer,
) -> tuple[Rows | None, list[Term]]:
    """Rows for the parameters `in_rows`, whose columns are `segments`, and terms for the rest."""
    assert tape.output is not None
    examples, outputs = output.shape[0], output.numel() // output.shape[0]
    segments = segments.spaced(memory.column_multiple(output.device))
    writer = buffer.writer(in_rows, segments, output, tape.dtype)
    units = torch.eye(outputs, dtype=tape.dtype, device=output.device)
    units = units[:, None].expand(outputs, examples, outputs).reshape(outputs, *output.shape)

    local = {tape.ops[at].outputs.start: tape.ops[at] for at in separation.shared}
    apart = set(range(tape.ops[-1].outputs.stop)).difference(*[op.outputs for op in local.values()])
    by_output = {site.op.outputs.start: site for site in sites}
    terms: list[Term] = []
    exits: dict[int, tuple[Layout, Tensor]] = {}
    with untracked():
        for op, cotangents in tape.pull({tape.output: lambda: units}, None, apart, by_output):
            if (site := by_output.get(op.outputs.start)) is None:
                continue
            layout, g = next(iter(site.layouts.values())), cotangents[0]
            left_over = []
            for slot in site.slots:
                source = op.inputs[slot]
                if isinstance(source, Weight) and source.columns in in_rows and g is not None:
                    writer.write(op, slot, layout, g)
                elif term := factors(op, slot, layout, g, examples):
                    terms.append(term)
                else:
                    left_over.append(slot)
            if left_over:
                local[op.outputs.start] = op.keeping(left_over)
                for value, g in zip(op.outputs, cotangents, strict=True):
                    if g is not None:
                        exits[value] = site.layouts[value], site.layouts[value].split(g, examples)
    writer.finish()
    if exits:
        ops = [local[at] for at in sorted(local)]
        terms.append(Local(replace(tape, ops=ops, output=None), exits, budget))
    return Rows(writer.matrix, segments) if in_rows else None, terms
