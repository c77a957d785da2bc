"""The kernels against the definitions and mpmath, and their life in a process."""

import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mpmath
import numba
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tightmax as tm
from tightmax.simplex import dispatch
from tightmax.simplex.kernels import launch, team

DTYPES = [np.float32, np.float64]
# Along axis 1: short, ragged and long rows; narrow, ragged and wide inner dimensions.
SHAPES = [(700, k) for k in (1, 3, 8, 15, 16, 17, 33)] + [(3, 1000), (2, 20011)]
SHAPES += [(2, 5, 3), (2, 300, 2), (1, 129, 16), (1, 256, 31), (1, 40, 64), (2, 9, 301)]
# Several slabs to a tile, with elements of every size that is copied differently.
SHAPES += [(301, 3, 2), (90, 7, 2), (70, 5, 3), (40, 127, 5), (50, 4, 12), (30, 2, 63), (5, 27)]


@pytest.fixture
def two_threads():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "2")
        patch.setattr(numba.config, "NUMBA_NUM_THREADS", 2)
        patch.setattr(torch, "get_num_threads", lambda: 2)
        team.renew()
        assert team.threads_for(2**20) == 2
        yield
    team.renew()


def hostile(shape, dtype, random):
    """Rows of every scale and offset, with ties, masked scores, an empty row and a NaN."""
    rows = (shape[0], 1, *shape[2:])
    x = random.standard_normal(shape) * 10 ** random.uniform(-3, 2, rows)
    x = np.where(random.random(rows) < 0.2, x.round(), x) + random.choice([0, 0, -900, 5e3], rows)
    x[random.random(shape) < 0.1] = -np.inf
    if x.size > 20 * shape[1]:
        np.moveaxis(x, 1, 0)[(slice(None), *[-1] * (x.ndim - 1))] = -np.inf
        x.flat[0] = np.nan
    return x.astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [*dispatch.DEFINITIONS, "cross_entropy", "soft_cross_entropy"])
def test_kernels_match_definitions(name, dtype, two_threads):
    random, eps = np.random.default_rng(0), np.finfo(dtype).eps
    for shape in SHAPES:
        for temperature in 1.0, 4.0:
            x, target = hostile(shape, dtype, random), None
            if name == "cross_entropy":
                target = random.integers(shape[1], size=shape[:1] + shape[2:])
            elif name == "soft_cross_entropy":
                target = tm.softmax(x.round(), 1, 100, where=x == x)
            result = launch.run(name, x, 1, temperature, None, target)
            with np.errstate(all="ignore"):
                if target is None:
                    expected = dispatch.DEFINITIONS[name](
                        x.astype(np.longdouble), 1, temperature, np
                    )
                else:
                    expected = tm.cross_entropy(x.astype(np.longdouble), target, 1, temperature)
            # Rounding x − max x costs tiny results digits, which only softmax itself avoids.
            relative = (4 if (name, temperature) == ("softmax", 1) else 400) * eps
            absolute = (
                8 * eps if name in ("sparsemax", "entmax15", "logsumexp") else np.finfo(dtype).tiny
            )
            assert_allclose(result, expected, relative, absolute, err_msg=f"{shape} {temperature}")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_rows_split_among_threads(name, dtype, two_threads):
    random, limits = np.random.default_rng(5), np.finfo(dtype)
    for shape in (1, 70001), (1, 22001, 3), (3, 2001, 33), (1, 257, 301):
        x = hostile(shape, dtype, random)
        x[0, : shape[1] * 2 // 3, ...][..., -2:] = -np.inf  # some rows have a chunk with no mass
        assert launch.is_split(name, *shape[:2], x[0, 0].nbytes, 2)
        with np.errstate(all="ignore"):
            expected = dispatch.DEFINITIONS[name](x.astype(np.longdouble), 1, 1.0, np)
        result = launch.run(name, x, 1, 1.0, None, None)
        assert_allclose(
            result, expected, (6 if name == "softmax" else 400) * limits.eps, limits.tiny
        )
        x.flat[-1] = np.inf
        assert launch.run(name, x, 1, 1.0, None, None) is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", [tm.softmax, tm.log_softmax, tm.sparsemax, tm.entmax])
def test_backward_kernels_match_autograd(function, dtype, use_kernels):
    random = np.random.default_rng(1)
    for shape in (50, 3), (5, 37), (2, 300, 2), (2, 9, 21), (9, 5, 3):
        x = torch.tensor(random.standard_normal(shape).astype(dtype), requires_grad=True)
        gradient, gradients = torch.randn_like(x), []
        for kernel in False, True:
            use_kernels(kernel)
            gradients += torch.autograd.grad(
                function(x, axis=1, temperature=2, where=x > -1), x, gradient
            )
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("dtype", "spread"), [(np.float32, 1), (np.float32, 25), (np.float64, 200)]
)
def test_error_against_mpmath(dtype, spread, kind, both_paths):
    x = (spread * np.random.default_rng(2).standard_normal((6, 70))).astype(dtype)
    with mpmath.workdps(400):
        weights = np.array([[mpmath.exp(float(value)) for value in row] for row in x])
        exact = weights / weights.sum(1, keepdims=True)
        logs = np.vectorize(mpmath.log)(exact)

    def worst(result, truth):
        errors = abs(np.asarray(result).astype(float).astype(object) - truth)
        return (errors / np.spacing(abs(truth).astype(dtype)).astype(float)).max()

    tensor = torch.from_numpy(x)
    assert worst(tm.softmax(kind(x)), exact) <= min(4, worst(tensor.softmax(1), exact))
    assert worst(tm.log_softmax(kind(x)), logs) <= max(2, worst(tensor.log_softmax(1), logs))


def test_any_memory_layout(both_paths):
    base = np.random.default_rng(3).standard_normal((3, 300, 160)).astype(np.float32)
    base.flags.writeable = False
    views = (
        base.T,
        base[:, ::-1],
        base[:, :9, ::2].swapaxes(0, 2),
        np.broadcast_to(base[0, :5], (3, 5, 160)),
    )
    for x in (*views, base.astype(np.float16)):
        for axis in 0, 2:
            keep, target = x > -2, x.argmax(axis)
            plain = (
                torch.tensor(np.where(keep, x, -np.inf))
                .double()
                .log_softmax(axis)
                .nan_to_num(-np.inf)
                .numpy()
            )
            tolerance = 1e-5 if x.dtype == np.float32 else 2e-3
            assert_allclose(tm.softmax(x, axis, where=keep), np.exp(plain), atol=tolerance)
            losses = tm.cross_entropy(x, target, axis, where=keep)
            assert_allclose(
                losses[keep.any(axis)], -plain.max(axis)[keep.any(axis)], tolerance, tolerance
            )


@pytest.mark.parametrize("function", [tm.softmax, tm.log_softmax, tm.sparsemax, tm.stablemax])
def test_extra_memory_is_less_than_the_output(function, use_kernels):
    use_kernels(True)
    x = np.ones((2048, 1024), np.float32)
    for call in partial(function, x), partial(function, x.T, where=x.T > 0):
        call()
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2 * x.nbytes


def test_python_threads(use_kernels, two_threads):
    use_kernels(True)
    inputs = list(np.random.default_rng(4).standard_normal((4, 100, 500)))
    expected = [tm.softmax(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        for index, result in enumerate(pool.map(tm.softmax, inputs * 25)):
            assert_array_equal(result, expected[index % 4])


def run_python(program, **environment):
    subprocess.run(
        [sys.executable, "-c", program], check=True, timeout=120, env=os.environ | environment
    )


def test_single_calls_import_neither_torch_nor_numba():
    run_python(
        "import sys, numpy, tightmax\n"
        "tightmax.softmax([1, 2]), tightmax.softmax(numpy.ones((256, 1000)))\n"
        "assert not {'torch', 'numba'} & set(sys.modules)",
        TIGHTMAX_KERNELS="",
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_after_threads_have_run():
    run_python(
        "import os, numpy, tightmax\n"
        "x = numpy.ones((256, 1024)); tightmax.softmax(x)\n"
        "if os.fork() == 0: os._exit(int((tightmax.softmax(x) != 1 / 1024).any()))\n"
        "assert os.wait()[1] == 0",
        TIGHTMAX_KERNELS="always",
        OMP_NUM_THREADS="2",
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_while_another_thread_loads_a_kernel():
    run_python(
        "import os, signal, sys, threading, time, tightmax\n"
        "threading.Thread(target=tightmax.softmax, args=([1, 1],)).start()\n"
        "while 'numba' not in sys.modules: time.sleep(0.001)\n"
        "if os.fork() == 0: signal.alarm(100); os._exit(int(tightmax.softmax([1, 1])[0] != 0.5))\n"
        "assert os.wait()[1] == 0",
        TIGHTMAX_KERNELS="always",
    )


def test_compiles_where_no_cache_can_be_written():
    from tightmax.simplex.kernels.compiling import cached

    # Numba finds no folder for a function without a file, just as in a read-only installation.
    assert cached(numba.njit, "int64(int64)", eval("lambda n: n + 1"))(1) == 2


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_compiles_where_the_cache_is_damaged(suffix, tmp_path, monkeypatch):
    from tightmax.simplex.kernels.compiling import cached

    def successor(n):
        return n + 1

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    cached(numba.njit, "int64(int64)", successor)
    (path,) = tmp_path.rglob(f"*.{suffix}")
    for damaged in path.read_bytes()[:50], b"":
        path.write_bytes(damaged)
        assert cached(numba.njit, "int64(int64)", successor)(1) == 2
