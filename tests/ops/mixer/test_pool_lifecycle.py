"""A server's pools through random prefills, checkpoints, steps, drafts, flushes and reuse, beside the reference."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from ssdnumba import mixer, mixer_flush, mixer_step, reference, step_buffer
from ssdnumba.accuracy import OUTPUT_ROUNDINGS, element_bounds, output_bounds, worst_share
from ssdnumba.dtypes import FLOAT32
from ssdnumba.samples import mixer_inputs
from tests.harness import assert_same_bits, every_backend, run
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


class Server(RuleBasedStateMachine):
    """It has no norm, so that the bound for each element applies. Whatever must not be read is NaN."""

    def __init__(self, backend):
        super().__init__()
        self.backend = backend
        self.requests, self.accepted = {}, {}  # by row. The second has the rows with tokens in the buffer

    @initialize(data=st.data(), seed=st.integers(0, 2**16), width=st.integers(2, 4), max_tokens=st.integers(1, 8))
    def start(self, data, seed, width, max_tokens):
        self.dtype = data.draw(st.sampled_from(float_types(self.backend)[:3]))
        self.headdim, length = data.draw(st.sampled_from([16, 64, 80])), width + data.draw(st.integers(-1, 2))
        self.random, self.max_tokens = np.random.default_rng(seed), max_tokens
        self.weights = mixer_inputs(0, 0, NHEADS, self.headdim, NGROUPS, DSTATE, self.dtype, width, seed)
        self.row_length = self.weights.pop("zxbcdt").shape[2]
        del self.weights["norm_weight"], self.weights["D"]  # the skip would hide a wrong state
        self.weights["A"] /= 20
        state = np.full((ROWS, NHEADS, self.headdim, DSTATE), np.nan, FLOAT32)
        self.pools = {
            "conv_state": np.full((ROWS, len(self.weights["conv_weight"]), length), np.nan, self.dtype),
            "state": state,
            "buffer": step_buffer(state, NGROUPS, self.dtype, max_tokens),
        }
        self.new = Request(np.zeros_like(self.pools["conv_state"][0]), *np.zeros((2, *state.shape[1:])))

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

    def call(self, function, tensors, indices, written, **options):
        """Only the `written` rows may change."""
        before = {name: pool.copy() for name, pool in self.pools.items()}
        indices = {name: np.array(values, np.int32) for name, values in indices.items()}
        results = run(function, self.backend, tensors | indices, **options)
        others = sorted(set(range(ROWS)) - set(written))
        for name, pool in self.pools.items():
            assert_same_bits(pool[others], before[name][others])
        return results

    def check_states(self, rows):
        for row in set(rows) - {PADDING}:
            request = self.requests[row]
            assert_same_bits(self.pools["conv_state"][row], request.conv_state)
            bound = element_bounds(self.dtype, FLOAT32, OUTPUT_ROUNDINGS, DSTATE, request.absolute_state, 1)
            assert_within(self.pools["state"][row], request.state, bound)

    def flush(self, rows):
        indices = {"state_indices": rows, "accepted": [self.accepted.pop(row, 0) for row in rows]}
        self.call(mixer_flush, self.pools | {"A": self.weights["A"]}, indices, rows)
        self.check_states(rows)

    def flush_if_buffered(self, rows):
        if buffered := sorted(self.accepted.keys() & set(rows)):
            self.flush(buffered)

    def some_rows(self, data):
        """Of requests, in any order and perhaps with padding."""
        return data.draw(st.lists(st.sampled_from([*self.requests, PADDING]), min_size=1, unique=True))

    @property
    def sizes(self):
        return {"headdim": self.headdim, "ngroups": NGROUPS}

    @rule(data=st.data(), order=st.permutations(range(ROWS)), count=st.integers(1, 2), tail=st.sampled_from([0, 5]))
    def prefill(self, data, order, count, tail):
        """Each sequence is new, goes on in its row, or starts from a row that the call only reads."""
        draw, cached = data.draw, [row for row in order[2 * count :] if row in self.requests]
        lengths = [draw(st.sampled_from([1, 2, 0, 3, 64, 65, 130]) | st.integers(1, 40)) for _ in range(count)]
        rows = [draw(st.sampled_from([row, row, row, PADDING])) for row in order[:count]]
        sources = [draw(st.sampled_from([-1, *cached, *[row] * (row in self.requests)])) for row in rows]
        checkpoints = [draw(st.sampled_from([-1, row])) for row in order[count : 2 * count]]
        offsets = [draw(st.integers(0, length)) for length in lengths]
        self.flush_if_buffered(rows + sources + checkpoints)

        prompts = [self.nans(n) if row == PADDING else self.tokens(n) for row, n in zip(rows, lengths, strict=True)]
        tensors = self.weights | {"zxbcdt": np.concatenate([*prompts, self.nans(tail)])[None]}
        tensors |= {
            f"{end}_{name}": self.pools[name] for end in ("initial", "final") for name in ("conv_state", "state")
        }
        indices = {"cu_seqlens": np.cumsum([0, *lengths]), "state_indices": rows, "initial_state_indices": sources}
        indices |= {"checkpoint_indices": checkpoints, "checkpoint_offsets": offsets}
        saved = [checkpoint for row, checkpoint in zip(rows, checkpoints, strict=True) if row != PADDING]
        y = self.call(mixer, tensors, indices, rows + saved, **self.sizes)[0][0]

        *outputs, after_the_last = np.split(y, np.cumsum(lengths))
        assert not after_the_last.any()
        starts = [self.requests.get(source, self.new) for source in sources]
        for row, start, prompt, output, checkpoint, offset in zip(
            rows, starts, prompts, outputs, checkpoints, offsets, strict=True
        ):
            if row == PADDING:
                assert not output.any()
                continue
            self.requests[row] = self.advanced(start, prompt, output)
            if checkpoint >= 0:
                self.requests[checkpoint] = self.advanced(start, prompt[:offset])
        self.check_states(rows + saved)

    def check_step(self, rows, accepted_tokens, y):
        for row, tokens, output in zip(rows, accepted_tokens, y, strict=True):
            if row == PADDING:
                assert not output.any()
            else:
                self.requests[row] = self.advanced(self.requests[row], tokens, output[: len(tokens)])

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def plain_step(self, data):
        self.flush_if_buffered(rows := self.some_rows(data))
        tokens = [self.nans(1) if row == PADDING else self.tokens(1) for row in rows]
        tensors = self.weights | {name: self.pools[name] for name in ("conv_state", "state")}
        y = self.call(
            mixer_step, tensors | {"zxbcdt": np.concatenate(tokens)}, {"state_indices": rows}, rows, **self.sizes
        )
        self.check_step(rows, tokens, y[:, None])
        self.check_states(rows)

    @precondition(lambda self: self.requests)
    @rule(data=st.data(), steps=st.integers(1, 6))
    def draft(self, data, steps):
        """Several steps, so that buffers fill. The tokens that the next call will reject are NaN."""
        for _ in range(steps):
            rows, count = self.some_rows(data), data.draw(st.just(self.max_tokens) | st.integers(1, self.max_tokens))
            kept = [self.tokens(0 if row == PADDING else count - data.draw(st.integers(0, count))) for row in rows]
            zxbcdt = np.stack([np.concatenate([tokens, self.nans(count - len(tokens))]) for tokens in kept])
            indices = {"state_indices": rows, "accepted": [self.accepted.get(row, 0) for row in rows]}
            y = self.call(mixer_step, self.weights | self.pools | {"zxbcdt": zxbcdt}, indices, rows, **self.sizes)
            self.check_step(rows, kept, y)
            self.accepted |= {row: len(tokens) for row, tokens in zip(rows, kept, strict=True) if row != PADDING}

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def flush_some(self, data):
        self.flush(self.some_rows(data))

    @precondition(lambda self: len(self.requests) > 1)
    @rule(data=st.data())
    def finish(self, data):
        self.flush_if_buffered([row := data.draw(st.sampled_from(list(self.requests)))])
        self.pools["conv_state"][row] = self.pools["state"][row] = np.nan
        del self.requests[row]


@every_backend
@pytest.mark.hypothesis
def test_any_life_of_a_pool(backend):
    run_state_machine_as_test(lambda: Server(backend), settings=settings(stateful_step_count=20))
