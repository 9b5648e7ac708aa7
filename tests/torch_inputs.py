"""What the tests on torch tensors share."""

import contextlib
import functools

import torch

from benchmarks.cases import Case
from ssdnumba.accuracy import BOUNDS, worst_error
from ssdnumba.runtime.torch_views import torch_dtypes

# Batch, tokens and heads for which an H100 takes each kind of schedule.
SCHEDULES = {"whole": (2, 50, 4), "stream-K": (4, 1024, 80), "replay": (1, 640, 8), "summaries": (1, 16384, 6)}


def device_of(backend):
    return "cpu" if backend == "cpu" else "cuda"


def torch_inputs(backend, batch, seqlen, nheads, seed=0, dtype=torch.bfloat16, **sizes):
    return Case("test", batch, seqlen, nheads, **sizes).inputs(seed, dtype, gated=True, device=device_of(backend))


def token_of(inputs):
    return {name: tensor[:, 0] if tensor.ndim > 1 else tensor for name, tensor in inputs.items()}


def assert_equal(results, expected):
    for got, want in zip(results, expected, strict=True):
        assert (got is None and want is None) or torch.equal(got, want)


@functools.cache
def _busy_work():
    return torch.cuda.Stream(), torch.randn(1024, 4096, device="cuda"), torch.empty(1024, 1024, device="cuda")


def keep_gpu_busy():
    """Another stream takes some multiprocessors for a while, so our blocks start late and out of order."""
    stream, matrix, product = _busy_work()
    with torch.cuda.stream(stream):
        torch.mm(matrix, matrix.T, out=product)


@functools.cache
def _green_context():
    from torch.cuda.green_contexts import GreenContext

    return GreenContext.create(8, 0)


@contextlib.contextmanager
def in_green_context():
    """Eight multiprocessors, with a null stream of their own."""
    torch.cuda._sleep(1), torch.cuda.synchronize(), _green_context().set_context()
    try:
        yield
    finally:
        torch.cuda.synchronize(), _green_context().pop_context()


def leaves_of(inputs):
    return {name: tensor.detach().clone().requires_grad_() for name, tensor in inputs.items()}


def assert_near(got, want, dtype, kind):
    """Within the contract's bound of that `kind` for a scan in `dtype`. Axis 2 of four counts as the heads."""
    assert got.shape == want.shape
    got, want = (tensor.detach().double().cpu().numpy() for tensor in (got, want))
    assert worst_error(got, want, 2 if got.ndim == 4 else None) <= getattr(BOUNDS[torch_dtypes()[dtype]], kind)
