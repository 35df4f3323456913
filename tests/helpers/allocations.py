"""Counting the memory behind the tensors that torch makes."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    """`largest` is the biggest storage that any operation returned, and `total` sums new ones."""

    largest = total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {storage.data_ptr() for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            self.largest = max(self.largest, storage.nbytes())
            self.total += 0 if storage.data_ptr() in given else storage.nbytes()
        return result


def _storages(tree):
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return [t.untyped_storage() for t in tensors if t.layout == torch.strided]
