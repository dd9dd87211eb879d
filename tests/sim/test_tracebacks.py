"""The Python that the simulator generates stays out of the author's tracebacks."""

import traceback

import numpy as np
import pytest

import tilefwk as tw
from tilefwk import nn


def test_a_failed_guard_shows_no_generated_frame():
    with pytest.raises(tw.BoundsError) as caught:
        tw.jit(lambda ids, table: nn.embedding(ids, table))(np.int32([9]), np.ones((4, 8), np.float32))
    assert "<tile program>" not in [frame.filename for frame in traceback.extract_tb(caught.tb)]
