import gc
import sys
from dataclasses import replace

import pytest

from tests.vendor.support import require_toolchain
from tilefwk.runtime.program import DEFAULT_TARGET, Options


def pytest_addoption(parser):
    parser.addoption("--target", help="compile for this chip wherever a test names none")


def pytest_configure(config):
    if target := config.getoption("--target"):
        Options.for_this_machine = lambda self: replace(self, target=target) if self.target is DEFAULT_TARGET else self


def pytest_collection_finish():
    """Torch's modules and the tests themselves live to the end. Searching them for garbage takes a sixth of a run."""
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("toolchain"):
        require_toolchain()


@pytest.fixture(autouse=True)
def torch_is_seeded():
    """So that a test's data do not depend on which tests ran before it."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
