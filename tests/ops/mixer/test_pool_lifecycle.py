"""A server's pools through random prefills, checkpoints, steps, drafts, flushes and reuse, beside the reference."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule, run_state_machine_as_test

from ssdnumba import mixer, mixer_flush, mixer_step, step_buffer
from ssdnumba.dtypes import FLOAT32
from tests.harness import assert_same_bits, every_backend, run
from tests.ops.mixer.requests import NGROUPS, PADDING, ROWS, Requests


class Server(Requests):
    """Whatever must not be read is NaN."""

    @initialize(data=st.data(), width=st.integers(2, 4), spare=st.integers(0, 3), max_tokens=st.integers(1, 8))
    def start(self, data, width, spare, max_tokens):
        self.draw_layer(data, width, width - 1 + spare)
        self.max_tokens, self.accepted = max_tokens, {}  # by the rows with tokens in the buffer
        state = np.full((ROWS, *self.new.state.shape), np.nan, FLOAT32)
        self.pools = {
            "conv_state": np.full((ROWS, *self.new.conv_state.shape), np.nan, self.dtype),
            "state": state,
            "buffer": step_buffer(state, NGROUPS, self.dtype, max_tokens),
        }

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
            self.assert_holds(self.requests[row], self.pools["conv_state"][row], self.pools["state"][row])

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

        starts = [self.requests.get(source, self.new) for source in sources]
        self.check_prefill(y, prompts, rows, starts, checkpoints, offsets)
        self.check_states(rows + saved)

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
