"""What the back ends ask of a sketch's operands. Only shapes and strides are read."""

from torch import Tensor


def rows_fit(
    out: Tensor, rows: Tensor, row_signs: Tensor, signs: Tensor, shifts: Tensor, length: int
) -> bool:
    """Whether the shapes are those that `sketch_rows` takes."""
    if out.dim() != 3 or rows.dim() != 4:
        return False
    outputs, examples, positions, width = rows.shape
    return (
        out.shape[:2] == (examples, outputs)
        and row_signs.shape == shifts.shape == (examples, positions)
        and signs.shape == (width,)
        and length >= min(width, 1)
    )


def products_fit(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    left_signs: Tensor,
    right_signs: Tensor,
    shifts: Tensor,
    length: int,
) -> bool:
    """Whether the shapes are those that `sketch_products` takes."""
    if (out.dim(), left.dim(), right.dim(), shifts.dim()) != (3, 4, 4, 1):
        return False
    (examples, outputs, _), a, b = out.shape, left.shape, right.shape
    return (
        (a[0], b[0]) in ((outputs, 1), (1, outputs), (outputs, outputs))
        and a[1] == b[1] == examples
        and a[2] == b[2]
        and left_signs.shape == (a[3],)
        and right_signs.shape == (b[3],)
        and min(a[3], 1) <= shifts.shape[0] <= a[3]
        and length >= min(b[3], 1)
    )


def units_fit(blocks: Tensor, size: int) -> bool:
    """Whether the shape is one that `sketch_units` takes."""
    return blocks.dim() == 3 and size <= blocks.shape[2] <= 2 * size


def separate_rows(out: Tensor) -> bool:
    """Whether the rows of `out` (N, C, W) have unit stride and share no memory."""
    (examples, outputs, extent), (by_example, by_output, by_entry) = out.shape, out.stride()
    if by_entry != 1 and extent > 1:
        return False
    for stride, size in sorted(((by_example, examples), (by_output, outputs))):
        if size > 1 and stride < extent:
            return False
        extent += stride * (size - 1)
    return True
