"""`MixerPool`'s methods in any order, with no discipline, beside the reference."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule, run_state_machine_as_test

from ssdnumba import ArgumentError, MixerPool
from ssdnumba.cli.devices import to_gpu
from ssdnumba.dtypes import FLOAT32
from ssdnumba.ops.decode.plan import layer_step
from ssdnumba.runtime.call import forget_plans
from tests.harness import STYLES, every_backend, run
from tests.ops.mixer.requests import PADDING, ROWS, Request, Requests

ANY_ROW = st.sampled_from([*range(ROWS), PADDING])
orders, distinct_rows = st.permutations(range(ROWS)), st.lists(ANY_ROW, min_size=1, unique=True)


class Server(Requests):
    """A row that was given NaN leaves `requests`, until a call overwrites it."""

    @initialize(data=st.data(), width=st.integers(2, 4), max_tokens=st.integers(1, 8), on_host=st.booleans())
    def start(self, data, width, max_tokens, on_host):
        self.draw_layer(data, width, width - 1)
        self.requests, self.max_tokens, self.on_host = dict.fromkeys(range(ROWS), self.new), max_tokens, on_host
        weights, options = dict(self.weights), self.sizes | {"backend": self.backend, "max_tokens": max_tokens}
        if data.draw(st.booleans()):
            weights["A"], options["A_is_log"] = np.log(-weights["A"]), True
            self.weights["A"] = -np.exp(weights["A"].astype(float))
        if self.backend != "cpu":
            weights = {name: to_gpu(array) for name, array in weights.items()}
        self.pool = MixerPool(ROWS, **weights, **options)
        layer_step.MOST_UNBUFFERED_BYTES = 2 * self.new.state.size * FLOAT32.itemsize  # three rows take the buffer
        forget_plans()

    def call(self, method, tensors=None, styles=None, **indices):
        indices = {name: np.array(values, np.int32) for name, values in indices.items()}
        styles = (styles or {}) | dict.fromkeys(indices if self.on_host else (), "host")
        return run(
            getattr(self.pool, method), "cpu" if self.backend == "cpu" else "auto", (tensors or {}) | indices, styles
        )

    def sound(self, rows):
        return [row if row in self.requests else PADDING for row in rows]

    @rule(data=st.data(), order=orders, count=st.integers(1, 2), tail=st.sampled_from([0, 5]))
    def prefill(self, data, order, count, tail):
        """New, the next turn in its row, or a fork. Its checkpoint may go into a used row."""
        draw, only_read = data.draw, self.sound(order[2 * count :])
        lengths = [draw(st.sampled_from([1, 2, 0, 3, 64, 65]) | st.integers(1, 40)) for _ in range(count)]
        rows = [draw(st.sampled_from([row, row, row, PADDING])) for row in order[:count]]
        sources, checkpoints, offsets, more = [PADDING] * count, [PADDING] * count, [0] * count, {}
        if draw(st.booleans()):
            more["from_rows"] = sources = [
                draw(st.sampled_from([*self.sound([row] * 3), *only_read, -1])) for row in rows
            ]
        if draw(st.booleans()):
            checkpoints = [draw(st.sampled_from([row, -1])) for row in order[count : 2 * count]]
            offsets = [draw(st.integers(0, length)) for length in lengths]
            more |= {"checkpoint_rows": checkpoints, "checkpoint_offsets": offsets}
        prompts = [self.nans(n) if row == PADDING else self.tokens(n) for row, n in zip(rows, lengths, strict=True)]
        zxbcdt = np.concatenate([*prompts, self.nans(tail)])[None]
        y = self.call("prefill", {"zxbcdt": zxbcdt}, rows=rows, cu_seqlens=np.cumsum([0, *lengths]), **more)
        starts = [self.requests.get(source, self.new) for source in sources]
        self.check_prefill(y[0], prompts, rows, starts, checkpoints, offsets)

    @rule(batches=st.lists(distinct_rows, min_size=1, max_size=4), repeats=st.sampled_from([1, 1, 9]))
    def step(self, batches, repeats):
        for rows in map(self.sound, batches[:1] * (repeats - 1) + batches):
            tokens = [self.nans(1) if row == PADDING else self.tokens(1) for row in rows]
            self.check_step(rows, tokens, self.call("step", {"zxbcdt": np.concatenate(tokens)}, rows=rows)[:, None])

    @rule(data=st.data(), batches=st.lists(distinct_rows, min_size=1, max_size=4))
    def draft(self, data, batches):
        """The drafts that will be rejected are NaN."""
        for rows in map(self.sound, batches):
            count = data.draw(st.just(self.max_tokens) | st.integers(1, self.max_tokens))
            kept = [self.tokens(0 if row == PADDING else count - data.draw(st.integers(0, count))) for row in rows]
            zxbcdt = np.stack([np.concatenate([tokens, self.nans(count - len(tokens))]) for tokens in kept])
            self.check_step(rows, kept, self.call("step", {"zxbcdt": zxbcdt}, rows=rows))
            if max(rows) >= 0 and data.draw(st.booleans()):
                with pytest.raises(ArgumentError, match="call accept"):
                    self.pool.copy([0], [1])
            self.call("accept", rows=rows[::-1], counts=[len(tokens) for tokens in kept][::-1])

    @precondition(lambda self: len(self.requests) > 3)
    @rule(row=st.integers(0, ROWS - 1))
    def step_with_nan(self, row):
        self.call("step", {"zxbcdt": self.nans(3)}, rows=[row, PADDING, PADDING])
        self.requests.pop(row, None)

    @rule(data=st.data(), rows=distinct_rows)
    def copy(self, data, rows):
        sources, before = self.sound([data.draw(ANY_ROW) for _ in rows]), dict(self.requests)
        self.call("copy", from_rows=sources, rows=rows)
        self.requests |= {
            row: before[source] for source, row in zip(sources, rows, strict=True) if min(source, row) >= 0
        }

    @rule(rows=st.lists(ANY_ROW, min_size=1, max_size=8))
    def read(self, rows):
        states = self.call("read", rows=(rows := self.sound(rows)))
        for row, conv_state, state in zip(rows, *states, strict=True):
            self.assert_holds(self.requests.get(row, self.new), conv_state, state)

    @rule(rows=distinct_rows, spare=st.integers(0, 2), style=st.sampled_from(STYLES))
    def write(self, rows, spare, style):
        channels, length = self.new.conv_state.shape
        conv_states = self.random.standard_normal((len(rows), channels, spare + length)).astype(self.dtype)
        states = self.random.standard_normal((len(rows), *self.new.state.shape)).astype(self.dtype)
        tensors = {"conv_state": conv_states, "state": states}
        self.call("write", tensors, dict.fromkeys(tensors, style), rows=rows)
        for row, conv_state, state in zip(rows, conv_states, states.astype(float), strict=True):
            if row != PADDING:
                self.requests[row] = Request(conv_state[:, spare:], state, abs(state))

    def teardown(self):
        if self.requests:
            self.read(range(ROWS))


@every_backend
@pytest.mark.hypothesis
def test_any_order_of_calls(backend):
    with mock.patch.object(layer_step, "MOST_UNBUFFERED_BYTES"):
        run_state_machine_as_test(lambda: Server(backend), settings=settings(stateful_step_count=12))
    forget_plans()
