import pytest

from tests.vendor.support import require_toolchain


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("toolchain"):
        require_toolchain()
