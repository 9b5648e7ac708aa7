"""What the reference knows of a server's requests, for the stateful properties."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine

from ssdnumba import reference
from ssdnumba.accuracy import OUTPUT_ROUNDINGS, element_bounds, output_bounds, worst_share
from ssdnumba.dtypes import FLOAT32
from ssdnumba.samples import mixer_inputs
from tests.harness import assert_same_bits
from tests.ops.scan.strategies import float_types

ROWS, NHEADS, NGROUPS, DSTATE, PADDING = 6, 4, 2, 16, -1
CONVOLUTION_ERROR = 1e-5  # its float32 sum may cancel, so this part is not relative


class Request(NamedTuple):
    """What the reference knows of a row."""

    conv_state: np.ndarray
    state: np.ndarray
    absolute_state: np.ndarray  # M of the accuracy contract


def assert_within(got, want, scan_bound):
    """The convolution rounds x, B and C, which adds three roundings to the scan's four."""
    assert (share := worst_share(got, want, 2 * scan_bound + CONVOLUTION_ERROR)) <= 1, f"{share:.2f} times a bound"


class Requests(RuleBasedStateMachine):
    """Its layer has no norm, so that the bound for each element applies."""

    def __init__(self, backend):
        super().__init__()
        self.backend, self.requests = backend, {}  # by row

    def draw_layer(self, data, width, length):
        """`length` is that of the convolution's state."""
        self.dtype = data.draw(st.sampled_from(float_types(self.backend)[:3]))
        self.headdim, seed = data.draw(st.sampled_from([16, 64, 80])), data.draw(st.integers(0, 2**16))
        self.random, self.sizes = np.random.default_rng(seed), {"headdim": self.headdim, "ngroups": NGROUPS}
        self.weights = mixer_inputs(0, 0, NHEADS, self.headdim, NGROUPS, DSTATE, self.dtype, width, seed)
        self.row_length = self.weights.pop("zxbcdt").shape[2]
        del self.weights["norm_weight"], self.weights["D"]  # the skip would hide a wrong state
        self.weights["A"] /= 20
        conv_state = np.zeros((len(self.weights["conv_weight"]), length), self.dtype)
        self.new = Request(conv_state, *np.zeros((2, NHEADS, self.headdim, DSTATE)))

    def tokens(self, count):
        return self.random.standard_normal((count, self.row_length)).astype(self.dtype)

    def nans(self, count):
        return np.full((count, self.row_length), np.nan, self.dtype)

    def advanced(self, request, tokens, y=None):
        """The request after these tokens. `y` is checked, if it is given."""
        inner, weights = NHEADS * self.headdim, self.weights
        z, xBC, dt = np.split(tokens[None], [inner, -NHEADS], -1)
        convolution = weights["conv_weight"], weights["conv_bias"]
        convolved = reference.conv1d(xBC, *convolution, activation="silu", initial_state=request.conv_state[None])[0]
        x, B, C = np.split(convolved, [inner, -NGROUPS * DSTATE], -1)
        x, z = (each.reshape(1, -1, NHEADS, self.headdim) for each in (x, z))
        B, C = (each.reshape(1, -1, NGROUPS, DSTATE) for each in (B, C))
        scan = reference.Scan.of(x, dt, weights["A"], B, C, z=z, dt_bias=weights["dt_bias"], dt_softplus=True)
        want, state = scan._replace(initial_state=request.state[None]).run()
        absolute = scan._replace(initial_state=request.absolute_state[None])
        if y is not None:
            assert_within(y.reshape(want.shape), want, output_bounds(absolute, self.dtype)[0])
        conv_state = np.concatenate([request.conv_state, xBC[0].T], 1)[:, len(tokens) :]
        return Request(conv_state, state[0], absolute.absolute().run()[1][0])

    def assert_holds(self, request, conv_state, state):
        assert_same_bits(conv_state, request.conv_state)
        bound = element_bounds(self.dtype, FLOAT32, OUTPUT_ROUNDINGS, DSTATE, request.absolute_state, 1)
        assert_within(state, request.state, bound)

    def check_step(self, rows, accepted_tokens, y):
        for row, tokens, output in zip(rows, accepted_tokens, y, strict=True):
            if row == PADDING:
                assert not output.any()
            else:
                self.requests[row] = self.advanced(self.requests[row], tokens, output[: len(tokens)])

    def check_prefill(self, y, prompts, rows, starts, checkpoints, offsets):
        *outputs, after_the_last = np.split(y, np.cumsum([len(prompt) for prompt in prompts]))
        assert not after_the_last.any()
        for row, start, prompt, output, checkpoint, offset in zip(
            rows, starts, prompts, outputs, checkpoints, offsets, strict=True
        ):
            if row == PADDING:
                assert not output.any()
                continue
            self.requests[row] = self.advanced(start, prompt, output)
            if checkpoint >= 0:
                self.requests[checkpoint] = self.advanced(start, prompt[:offset])
