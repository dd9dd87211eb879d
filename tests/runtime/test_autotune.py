"""Searching the planner's candidates."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import tilefwk as tw
from tilefwk.ir.graph import Apply, walk

rng = np.random.default_rng(0)
A, B = (rng.standard_normal(shape).astype(np.float16) for shape in ((96, 512), (512, 128)))


@tw.jit
def product(a: tw.Tensor[tw.float16, "M", "K"], b: tw.Tensor[tw.float16, "K", "N"]):
    return tw.matmul(a, b, out_dtype=tw.float32)


class Counting(ThreadPoolExecutor):
    submitted = 0

    def submit(self, *args):
        self.submitted += 1
        return super().submit(*args)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEFWK_CACHE_DIR", str(tmp_path))


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEFWK_CACHE_DIR", str(tmp_path_factory.mktemp("serial")))
        return product.autotune(A, B)


def test_the_tuned_program_is_faster_and_right_at_every_size(serial):
    assert serial.profile(A, B).time_us < product.compile().profile(A, B).time_us
    for a, b in ((A, B), (A[:37, :50], B[:50, :3])):
        np.testing.assert_allclose(serial(a, b), a.astype(np.float64) @ b, atol=1e-3)


def test_a_process_pool_finds_the_same_tiles(serial):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert product.autotune(A, B, executor=pool).graph == serial.graph


def test_a_dask_client_finds_the_same_tiles(serial):
    from distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    # With the dashboard off, the scheduler still serves its health pages, by default on every interface.
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, threads_per_worker=2, processes=False, protocol="tcp", **options) as client:
        assert product.autotune(A, B, executor=client).graph == serial.graph


def test_progress_is_shown_and_results_are_cached(serial, capsys):
    specs = tw.Tensor(tw.float16, A.shape), tw.Tensor(tw.float16, B.shape)
    with Counting(1) as executor:
        product.autotune(*specs, executor=executor)
        tried = executor.submitted
        assert f"{tried}/{tried}" in capsys.readouterr().err
        assert product.autotune(A, B, executor=executor).graph == serial.graph
        assert executor.submitted == tried and capsys.readouterr().err == ""
        product.autotune(A[:16], B[:, :16], executor=executor)
        assert executor.submitted > tried


def test_tiles_that_do_not_fit_are_skipped():
    @tw.jit
    def total(a, b, c, d):
        return a * b + c * d

    specs = [tw.Tensor(tw.float32, [64, 16384]) for _ in range(4)]
    assert total.autotune(*specs).profile(*specs).time_us <= total.compile(*specs).profile(*specs).time_us


def test_the_authors_tiles_are_kept():
    @tw.jit
    def fixed(a, b):
        with tw.tiling(cube=(16, 16, 16), buffers=1):
            return tw.matmul(a, b)

    nodes = [node for node in walk(fixed.autotune(A, B).graph.body) if isinstance(node, Apply)]
    assert {(node.tiling.cube, node.tiling.buffers) for node in nodes} == {((16, 16, 16), 1)}


def test_control_flow_that_reads_data_and_writes_nothing():
    @tw.jit
    def head(x: tw.Tensor[tw.float32, "M", 64], count: tw.Tensor[tw.int32, 1]):
        n = tw.get_tensor_data(count, [0])
        x[:n] = x[:n] + 1

    x, count = np.zeros((500, 64), np.float32), np.int32([300])
    tuned = head.autotune(x, count)
    assert not x.any()
    tuned(x, count)
    assert (x[:300] == 1).all() and not x[300:].any()
