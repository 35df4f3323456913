"""The numerical kernels. Each call goes to the fastest back end that serves it."""

from .dispatch import is_compiled, logged, missing, status
from .matmul import (
    add_products,
    long_products,
    matmul,
    measured_library,
    norms,
    occupied,
    shared_right,
    takes_onednn,
    using_library,
)
from .precise import add_lower, add_product, mirrored, product
from .probe import state_dtype
from .reference.activation import activation_product, softmax_product, tanh
from .reference.attention import attention_jvp, attention_vjp
from .reference.convolution import channels_last, convolve_3x3, convolve_taps, gather_taps
from .reference.embedding import embedding_accumulate, embedding_jvp
from .reference.factored import (
    Layer,
    entry_sums,
    factored_accumulate,
    factored_cross,
    factored_products,
    factored_steps,
    outer_sums,
)
from .reference.features import feature_steps
from .reference.matrices import live_positions, matrix_product
from .reference.noise import fill_normal
from .reference.norm import batch_norm_jvp, batch_norm_vjp, layer_norm_jvp, layer_norm_vjp
from .reference.pooling import (
    Window,
    avg_pool_jvp,
    avg_pool_vjp,
    max_pool,
    max_pool_jvp,
    max_pool_vjp,
)
from .reference.sketch import (
    folded,
    mixed_in_groups,
    sketch_filters,
    sketch_products,
    sketch_rings,
    sketch_rows,
    sketch_units,
    wrapped,
)
from .reference.state import (
    advance,
    block_products,
    block_update,
    row_accumulate,
    row_products,
    row_step,
)
from .segments import Segments
