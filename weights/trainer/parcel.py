"""A trainer's state, wrapped to pass through Tunix's weight mapper unopened.

That mapper skips names it does not know and pads shapes that do not fit, so it is given one item.
"""

import dataclasses
from typing import Any

import numpy as np

PARCEL = "maxtext_state"


@dataclasses.dataclass(frozen=True)
class Parcel:
    state: Any
    actor: Any
    shape = ()
    dtype = np.dtype(np.float32)
