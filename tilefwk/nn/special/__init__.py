"""Special functions of float32 tensors of one shape, for the importers. Names follow `scipy.special`.

Every branch is computed for every element, and a select picks one, so a branch may overflow outside its own range.
"""

from collections.abc import Callable

import tilefwk as tw

where: Callable[..., tw.Tensor] = tw.where  # Here it never gives a number.
