"""What a kernel reads from outside its arguments is watched: a change compiles again, and nothing else does."""

import array
import collections
import configparser
import contextvars
import dataclasses
import enum
import logging
import math
import sys
import threading
import weakref
from types import MappingProxyType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import tilefwk as tw
from tests.frontend.harness import F32, Vector, check, graph_of, numbers, refused, runner

WIDTH = 32


def width():
    return WIDTH


def test_a_changed_global_recompiles(monkeypatch):
    kernel = tw.jit(lambda x: x * width())
    assert kernel(np.ones(1, np.float32)) == 32
    monkeypatch.setattr(sys.modules[__name__], "WIDTH", 64)
    assert kernel(np.ones(1, np.float32)) == kernel(np.ones(1, np.float32)) == 64
    assert kernel.compile_count == 2


class Settings:
    shared = 1

    def __init__(self):
        self.own = 1

    @property
    def total(self):
        return self.own + self.shared


@pytest.mark.filterwarnings("ignore:.*recompiled")
def test_a_changed_captured_value_recompiles(monkeypatch):
    number, items, table, settings, weights = 1, [1], {"k": SimpleNamespace(v=1)}, Settings(), np.ones(2, np.float32)
    tensor = tw.from_dlpack(np.ones(2, np.float32))

    def function(x: tw.Tensor[F32, 2]):
        return x + number + sum(items) + table["k"].v + settings.total + weights * 2 + tensor

    def rebind():
        nonlocal number
        number = 5

    kernel, x = tw.jit(function, backend="eager"), numbers(2)
    changes = [
        *(lambda: None, rebind, lambda: items.append(2), lambda: setattr(table["k"], "v", 3)),
        *(lambda: setattr(settings, "own", 4), lambda: monkeypatch.setattr(Settings, "shared", 7)),
        *(lambda: weights.fill(3), lambda: tensor.__iadd__(1), lambda: setattr(settings, "shared", 9)),
    ]
    for count, change in enumerate(changes, 1):
        change()
        np.testing.assert_array_equal(kernel.compile()(x), function(x))
        kernel.compile()
        assert kernel.compile_count == count


class Layer(NamedTuple):
    weight: float

    def __call__(self):
        return self.weight * WIDTH


def captured_values():
    """Pairs of a function that reads a number and one that changes it."""
    data, variable, model = {"k": 1}, contextvars.ContextVar("k", default=1), SimpleNamespace(w0=1, w1=1)
    numbers_, settings, parser = array.array("d", [1]), Settings(), configparser.ConfigParser(defaults={"k": "1"})
    reference, layer, user, ordered = weakref.ref(settings), Layer(2), collections.UserDict(k=1), {"k": 1}
    chain, proxy, get = collections.ChainMap({"k": 1}), MappingProxyType(data), ordered.get

    local, event, objects, records = threading.local(), threading.Event(), np.ones(1, object), np.ones(1, [("k", int)])
    local.k, record = 1, records[0]
    signal, raw = np.ones(4), bytearray([1])
    windows = np.lib.stride_tricks.sliding_window_view(signal, 2)
    lent = np.frombuffer(memoryview(raw).toreadonly(), np.uint8)

    class Derived(Settings):
        pass

    def helper(k=1):
        return k

    def replaced():
        return 1

    def imports():
        from settings_of_a_kernel import k

        return k

    yield imports, lambda: setattr(sys.modules["settings_of_a_kernel"], "k", 7)
    yield lambda: layer(), lambda: globals().update(WIDTH=7)
    yield lambda: sum(getattr(model, f"w{i}") for i in range(2)), lambda: setattr(model, "w1", 7)
    yield lambda: user["k"], lambda: user.update(k=7)
    yield lambda: chain["k"], lambda: chain.update(k=7)
    yield lambda: proxy["k"], lambda: data.update(k=7)
    yield lambda: get("k"), lambda: ordered.update(k=7)
    yield lambda: parser.getint("DEFAULT", "k"), lambda: parser.set("DEFAULT", "k", "7")
    yield lambda: variable.get(), lambda: variable.set(7)
    yield lambda: numbers_[0], lambda: numbers_.insert(0, 7)
    yield lambda: reference().own, lambda: setattr(settings, "own", 7)
    yield lambda: helper(), lambda: setattr(helper, "__defaults__", (7,))
    yield lambda: replaced(), lambda: setattr(replaced, "__code__", (lambda: 7).__code__)
    yield lambda: local.k, lambda: setattr(local, "k", 7)
    yield lambda: int(event.is_set()), event.set
    yield lambda: objects[0], lambda: objects.fill(7)
    yield lambda: int(record["k"]), lambda: records.fill(7)
    yield lambda: int(windows[0, 0]), lambda: signal.fill(7)
    yield lambda: int(lent[0]), lambda: np.frombuffer(raw, np.uint8).fill(7)
    yield lambda: Derived().total, lambda: setattr(Derived, "shared", 70)
    yield lambda: getattr(helper, "gain", 1), lambda: setattr(helper, "gain", 7)
    yield lambda: globals()["WID" + "TH"], lambda: globals().update(WIDTH=9)


def test_no_captured_value_goes_stale_or_compiles_for_nothing(monkeypatch):
    monkeypatch.setitem(globals(), "WIDTH", 32)
    monkeypatch.setitem(sys.modules, "settings_of_a_kernel", SimpleNamespace(k=1))
    for read, change in captured_values():
        kernel, x = tw.jit(lambda x, read=read: x * read(), backend="eager"), np.ones(1, np.float32)
        before = read()
        assert kernel.compile(x)(x) == kernel.compile(x)(x) == before
        change()
        assert kernel.compile(x)(x) == kernel.compile(x)(x) == read() != before
        assert kernel.compile_count == 2


def test_a_global_that_is_defined_after_a_failed_call_is_watched(monkeypatch):
    kernel, x = tw.jit(lambda x: x * LATE), np.ones(1, np.float32)
    with pytest.raises(NameError):
        kernel(x)
    for value in (2, 3):
        monkeypatch.setitem(globals(), "LATE", value)
        assert kernel(x) == value


def test_only_an_object_that_cannot_be_watched_is_traced_again(capsys):
    class Mode(enum.Enum):
        FAST = 2

    @dataclasses.dataclass
    class Config:
        scale: float

    config, log, hidden = Config(3), logging.getLogger("kernels"), array.array("d", [1])

    def watched(x: Vector):
        log.debug(f"tracing for {x.shape}")
        print("watched")
        return (x * config.scale * Mode.FAST.value * Settings().total * math.sqrt(width())).astype(F32)

    def unwatched(x: Vector):
        print("unwatched")
        return x * hidden[0]

    for kernel in (tw.jit(watched, backend="eager"), tw.jit(unwatched, backend="eager")):
        kernel.compile(), kernel.compile()
        assert kernel.compile_count == 1
    assert capsys.readouterr().out.split() == ["watched", "unwatched", "unwatched"]


def test_a_captured_array_is_one_constant_and_cannot_be_written():
    weights = numbers(4)

    def kernel(x: tw.Tensor[F32, 4]):
        scratch = np.zeros(4, np.float32)
        y = x * weights + weights + scratch
        scratch[0] = 1
        return y + scratch

    def writes(x: tw.Tensor[F32, 4]):
        tw.from_dlpack(weights)[...] = x

    assert len(graph_of(kernel).signature.constants) == 3
    check(kernel, "graph", (numbers(4),))
    refused(writes, tw.TraceError, "captured", "from_dlpack")
    with pytest.raises(tw.UnsupportedError, match="captured share memory"):
        runner(lambda x: x.assign(x + weights), "graph")(weights)
