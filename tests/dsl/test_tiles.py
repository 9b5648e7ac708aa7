"""The building blocks alone, on the GPU."""

import itertools

import numpy as np
import pytest

from ssdnumba.cli.devices import to_gpu, to_numpy
from ssdnumba.dsl.language import BF16, ELEMENTS, F16, F32, Address
from ssdnumba.dsl.tiles.order import Order
from ssdnumba.runtime.launches import Launch
from ssdnumba.runtime.program import Program

kernels = pytest.importorskip("tests.dsl.tile_kernels", reason="the CUDA compiler wheels are not installed")

DTYPES = {element: dtype for dtype, element in ELEMENTS.items()}
BOTH = (True, False)


def launch(kernel, blocks, record, arrays):
    """Returns the last array after the kernel."""
    on_gpu = {name: to_gpu(np.ascontiguousarray(array)) for name, array in zip(record._fields, arrays, strict=True)}
    step = Launch("test", kernel, blocks, record(*map(Address, on_gpu)))
    Program([step], 0).run({name: array.address for name, array in on_gpu.items()}, 0)
    return to_numpy(on_gpu[record._fields[-1]])


def stored(matrix, order, in_blocks):
    lines = (matrix if order.row_major else matrix.T).astype(DTYPES[order.element])
    return np.concatenate(np.split(lines, lines.shape[1] // 64, 1)) if in_blocks else lines


def check_product(method, element, rows, columns, depth, a_row_major, b_row_major, folder):
    kernel = kernels.Product(rows, columns, depth, Order(element, a_row_major), Order(element, b_row_major), method)
    random = np.random.default_rng(0)
    largest = 9000 if element == F32 else 8  # float32's operands have more bits than a tensor core would keep
    a, b = random.integers(-largest, largest + 1, (rows, depth)), random.integers(-8, 9, (depth, columns))
    operands = stored(a, kernel.a_order, method != "warp"), stored(b, kernel.b_order, method != "warp")
    got = launch(kernel, 1, kernels.ProductArguments, [*operands, np.full((rows, columns), np.nan, np.float32)])
    if len(wrong := np.argwhere(got != a @ b)):
        np.savez(folder / "operands.npz", a=a, b=b, got=got)
        pytest.fail(f"{len(wrong)} wrong, the first at {wrong[:8].tolist()}; the operands are in {folder}/operands.npz")


WIDTHS = (64, 128, 192, 256)
WARPGROUP_SHAPES = [
    *(("shared", 64, depth) for depth in WIDTHS),  # C B^T
    *(("registers", 64, depth) for depth in WIDTHS),  # S C^T, and x scores^T
    *(("registers", columns, 64) for columns in WIDTHS[1:]),  # x B
]


@pytest.mark.hopper
@pytest.mark.parametrize(("a_row_major", "b_row_major"), list(itertools.product(BOTH, BOTH)))
@pytest.mark.parametrize(("method", "columns", "depth"), WARPGROUP_SHAPES)
@pytest.mark.parametrize("element", [BF16, F16], ids=lambda element: element.ptx)
def test_warpgroup_products_are_exact(element, method, columns, depth, a_row_major, b_row_major, tmp_path):
    check_product(method, element, 64, columns, depth, a_row_major, b_row_major, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(("a_row_major", "b_row_major"), list(itertools.product(BOTH, BOTH)))
@pytest.mark.parametrize(
    "shape", [(16, 16, 16), (32, 32, 16), (16, 128, 16), (64, 64, 16), (64, 64, 64), (128, 128, 16)], ids=str
)
@pytest.mark.parametrize("element", [BF16, F16, F32], ids=lambda element: element.ptx)
def test_warp_products_are_exact(element, shape, a_row_major, b_row_major, tmp_path):
    check_product("warp", element, *shape, a_row_major, b_row_major, tmp_path)


@pytest.mark.hopper
@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize("stages", range(2, 7))
def test_the_pipeline_delivers_every_payload(stages):
    trips = np.array([1, 2, stages, 1000, *np.random.default_rng(stages).integers(1, 1001, 500)], np.int32)
    correct = launch(
        kernels.PipelineTrips(stages),
        len(trips),
        kernels.PipelineArguments,
        [trips, np.zeros((len(trips), 96), np.int32)],
    )
    np.testing.assert_array_equal(correct, np.broadcast_to(trips[:, None], correct.shape))
