"""The error for one invalid cell."""

from typing import Any

import numpy as np


class CellError(Exception):
    """A caller that knows the file and the column catches it, and raises `InvalidArgument` with the location."""

    def __init__(self, row_index: int | np.integer[Any], cause: str) -> None:
        self.row_index = int(row_index)
        self.cause = cause
