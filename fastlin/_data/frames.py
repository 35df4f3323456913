"""pandas' frames and series. The library is never imported here: whoever has one has done so.

Those that index the same rows are matched by index, and others by position. A column of text or
with missing values is an error, as are columns in another order than the first data's.
"""

import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from .._runtime.errors import FastlinError, warn
from .containers import found, is_indivisible, mapped

Array = np.ndarray[Any, Any]


def is_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def not_numeric(column: object, kind: object, what: str) -> FastlinError:
    remedy = "Drop it, or encode or tokenise it as it was in training."
    if "labels" in what:
        remedy = "Map it to the numbers that the model was trained on."
    return FastlinError(
        f"{what} have a column {column!r} of {kind}, which is not numeric. {remedy}"
    )


def values_of(table: Any, what: str, *, may_lack: bool) -> Array:
    """A frame (N, F) or a series (N,) as numbers. If it `may_lack` some, they become NaN."""
    if not len(table):
        return np.empty(table.shape)
    if table.ndim == 1 and isinstance(table.iloc[0], list | np.ndarray):
        return np.array(table.tolist())
    frame = (table.to_frame() if table.ndim == 1 else table).infer_objects()
    lacking = frame.columns[frame.isna().to_numpy(bool).any(0)].tolist()
    if lacking and not may_lack:
        raise FastlinError(
            f"{what} have missing values in the column {lacking[0]!r}. Remove or impute them."
        )
    if lacking:  # numbers beside `pd.NA` or None are objects until they are converted
        frame = frame.convert_dtypes() if object in [*frame.dtypes] else frame
    for name, dtype in frame.dtypes.items():
        if dtype.kind not in "biufc":
            raise not_numeric(name, f"dtype {dtype}", what)
    kinds = {"d" if lacking else dtype.kind for dtype in frame.dtypes}
    common = bool if kinds == {"b"} else int if kinds <= set("biu") else float
    narrow = all(dtype == np.float32 for dtype in frame.dtypes)
    dtype = np.float32 if narrow else complex if "c" in kinds else common
    values: Array = frame.to_numpy(dtype, **{"na_value": np.nan} if lacking else {})
    return values.reshape(table.shape)


def aligned(parts: Any) -> Any:
    """A batch's `parts`, with the rows of each frame and series in the order of the first's.

    Those whose indexes name other rows than the first's are matched by position.
    """
    if "pandas" not in sys.modules or len(tables := found(parts, is_pandas)) < 2:
        return parts
    order = tables[0].index

    def reordered(table: Any) -> Any:
        if not is_pandas(table) or len(index := table.index) != len(order) or index.equals(order):
            return table
        if not (index.is_unique and order.is_unique) or (at := index.get_indexer(order)).min() < 0:
            return table
        if any(one.tolist() == list(range(len(one))) for one in (index, order)):  # perhaps reset
            raise FastlinError(
                "The frames or series have the same index in different orders. Pass "
                "y.loc[x.index] to match rows by index, or y.to_numpy() to match by position."
            )
        return table.iloc[at]

    return mapped(reordered, parts, lambda value: is_pandas(value) or is_indivisible(value))


def column_names(data: Any, but: Collection[str] = ()) -> list[list[str]]:
    """The column names, `but` those, of each frame in `data` or in a list's first batch."""
    if "pandas" not in sys.modules:
        return []
    tables = found(data[:2] if type(data) is list else data, is_pandas)
    return [[str(n) for n in table.columns if n not in but] for table in tables if table.ndim == 2]


def check_columns(data: Any, fitted: list[list[str]], but: Collection[str] = ()) -> None:
    """Compare the columns of the frames in `data` with those that were `fitted`.

    Another order is an error. Other names only warn, since a window may slide along its columns.
    A series that is indexed by those names is taken for a row.
    """
    frames = column_names(data, but)
    if is_pandas(data) and data.ndim == 1 and any(len(data) == len(known) for known in fitted):
        frames = [list(data.index)] if data.index.inferred_type == "string" else []
    for number, names in enumerate(frames):
        for known in fitted if names not in fitted else ():
            ours, theirs = ([name.strip().casefold() for name in side] for side in (known, names))
            shared = set(ours) & set(theirs)
            # Later frames may be labels, which can share some columns with the inputs.
            if len(shared) < max(len(ours), len(theirs)) * (1 if number else 0.5):
                continue
            if [name for name in ours if name in shared] != [n for n in theirs if n in shared]:
                raise FastlinError(
                    "A frame's columns are in another order than in the data that fastlin first "
                    f"saw. Pass frame[{known}]."
                )
            if lacking := [
                name for name, key in zip(known, ours, strict=True) if key not in shared
            ]:
                warn(
                    f"a frame lacks the column {lacking[0]!r}, which the first data had. Columns "
                    "go to the model by position."
                )
