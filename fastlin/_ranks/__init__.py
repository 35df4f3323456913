"""Working over torch.distributed: the ranks' messages, and each one's share of the state."""

from .shard import WHOLE, Shard, Split
from .team import Team

__all__ = ["WHOLE", "Shard", "Split", "Team"]
