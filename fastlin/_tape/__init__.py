"""What a forward pass really did, read from its autograd graph, with a rule for each step."""

from .examples import Separation, Site, survey
from .groups import Groups, Tier, confirmed, find_groups, ranks_within
from .heads import last_layer
from .layout import Layout
from .record import MOST_SIZES, Readings, Unsupported, record
from .rules import as_real, is_view
from .tape import Op, Tape
from .tracking import untracked
from .weight import Scratch, State, Weight
