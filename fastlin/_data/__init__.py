"""The user's data, in all its forms, as batches."""

from .arrays import plain
from .batch import Batch, Inputs, as_batch, as_inputs, name_of, one_argument
from .batches import Batches
from .containers import mapped
from .frames import check_columns, column_names
from .graphs import is_edge_index, is_graph_layer, outside_split
from .intake import Intake, is_data_module, own_split, unpacked
from .keys import Keys, example_keys, full_keys, is_sliceable, mixed
from .layout import NamedParts, is_names, label_counts, quoted
from .padding import Padding, Trim
from .prefetch import (
    check_ahead,
    check_targets,
    has_usable_inputs,
    is_finite,
    prefetched,
    usable_examples,
)
from .replay import generator_states, set_generator_states
from .roles import Roles, is_key
from .tokens import IGNORED, Conventions, pad_of, refuse_cache
