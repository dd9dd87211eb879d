import functools

import pytest
from torch._export import utils


@pytest.fixture(autouse=True, scope="package")
def torch_lists_its_ops_once():
    """It would do so eighty times for each model that it decomposes, which takes longer than a small one's test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(utils, "_materialize_cpp_cia_ops", functools.cache(utils._materialize_cpp_cia_ops))
        yield
