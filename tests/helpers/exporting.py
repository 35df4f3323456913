"""Exporting a module with a batch of any size, and running it in ONNX Runtime."""

import pytest
import torch
from torch.export import Dim, ShapesCollection


def any_batch(x):
    shapes = ShapesCollection()
    shapes[x] = {0: Dim("batch")}
    return shapes


def exported(module, x):
    return torch.export.export(module, (x,), dynamic_shapes=any_batch(x))


def in_onnx(program):
    """A function that runs `program` in ONNX Runtime, on tensors."""
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    proto = torch.onnx.export(program, verbose=False).model_proto
    session = runtime.InferenceSession(proto.SerializeToString())
    names = [given.name for given in session.get_inputs()]
    return lambda *inputs: session.run(
        None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
    )
