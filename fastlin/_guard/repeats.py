"""Which held-out examples repeat others, and whether new inputs will do so too."""

from typing import NamedTuple

import torch
from torch import Tensor

#: Independent draws that should have this many equal pairs all but never have none.
_SURE_PAIRS = 10


class Hashes(NamedTuple):
    """The hashes of the training examples."""

    #: Those that are distinct, sorted; how many there were; and their sum, which wraps around.
    distinct: Tensor
    examples: int = 0
    total: int = 0

    def plus(self, keys: Tensor) -> "Hashes":
        distinct, total = torch.cat((self.distinct, keys)).unique(), keys.sum() + self.total
        return Hashes(distinct, self.examples + len(keys), int(total))


class Repeats(NamedTuple):
    #: For each held-out example: whether it is a training one, an earlier held-out one, and any
    #: other held-out one.
    seen: Tensor
    again: Tensor
    common: Tensor
    #: Whether inputs take so few values that most new ones will repeat the training data too.
    by_nature: bool

    @classmethod
    def of(cls, keys: Tensor, training: Hashes) -> "Repeats":
        """Find them among the held-out examples' `keys`.

        Training data that was oversampled has repeats too. So the held-out set must also look like
        independent draws from few values, and not like a copy of the training data or of a part.
        """
        seen, order = torch.isin(keys, training.distinct), keys.argsort(stable=True)
        again = torch.zeros_like(seen)
        again[order[1:]] = keys[order[1:]] == keys[order[:-1]]
        count, values = int(seen.sum()), len(training.distinct)
        few = 4 * values <= training.examples and 4 * count >= 3 * len(keys)
        all_of_it = (len(keys), int(keys.sum())) == (training.examples, training.total)
        once_each = count * (count - 1) > 2 * values * _SURE_PAIRS and not (seen & again).any()
        return cls(
            seen, again, torch.isin(keys, keys[again]), few and not all_of_it and not once_each
        )
