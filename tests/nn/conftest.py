import pytest

from tilefwk.nn import quantized


@pytest.fixture(autouse=True)
def small_layers_take_digits(monkeypatch):
    """Otherwise only layers of millions of weights would reach the digits of short groups."""
    monkeypatch.setattr(quantized, "_LARGE_LAYER", 1)
