"""torch-geometric's graphs and layers. The library is not imported: their owner has done that."""

import sys
from typing import Any

import torch
from torch import Tensor

from .._runtime.errors import FastlinError


def is_graph(value: object) -> bool:
    """Whether `value` is a `Data`, a `HeteroData`, or a `Batch` of either."""
    module = sys.modules.get("torch_geometric.data.data")
    return module is not None and isinstance(value, module.BaseData)


def is_list_of_graphs(value: object) -> bool:
    """Whether `value` is a list of single graphs, which are examples and not batches."""
    if type(value) is not list or not value or not all(map(is_graph, value)):
        return False
    return not any(isinstance(one, sys.modules["torch_geometric.data"].Batch) for one in value)


def batch_of_graphs(graphs: list[Any]) -> Any:
    return sys.modules["torch_geometric.data"].Batch.from_data_list(graphs)


def labels_of_graph(graph: Any) -> list[Any]:
    """The graph's `y`. A `HeteroData` may have one for each type of node or edge."""
    return [store["y"] for store in graph.stores if "y" in store]


def outside_split(value: object, name: str, labels: Tensor) -> Tensor | None:
    """Which of a graph's `labels` its mask of this `name`, such as `train_mask`, leaves out."""
    stores: Any = getattr(value, "stores") if is_graph(value) else ()  # noqa: B009
    masks = [store[name] for store in stores if name in store]
    if len(masks) != 1 or masks[0].dtype != torch.bool or len(masks[0]) != len(labels):
        return None
    if masks[0].ndim > 1:
        raise FastlinError(f"The graph's {name} holds several splits. Keep one: {name}[:, 0].")
    outside: Tensor = ~masks[0].view(-1, *[1] * (labels.ndim - 1)).expand_as(labels)
    return outside.to(labels.device)


def is_graph_layer(module: object) -> bool:
    layers = sys.modules.get("torch_geometric.nn.conv")
    return layers is not None and isinstance(module, layers.MessagePassing)


def is_edge_index(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and len(tensor) == 2 and tensor.dtype == torch.int64
