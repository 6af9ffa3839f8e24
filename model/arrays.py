"""Type aliases for the arrays that modules exchange."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating]
IntArray = NDArray[np.integer]
BoolArray = NDArray[np.bool_]
ImageArray = NDArray[np.uint8]
"""uint8 RGB, (height, width, 3)."""
Scalar = TypeVar("Scalar", bound=np.generic)
"""The element type of a function that returns the dtype it is given."""
