"""For each backend, wrong versions of the source, and the test that must catch each."""

from typing import NamedTuple


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    caught_by: str  # a pattern for pytest's -k
    tests: str = "ops/scan/test_forward_hard_cases.py"


MASK, GROUP, TAIL = "lengths_around_a_chunk and 65", "test_sizes and 24-96-7", "nan_reaches_no_other and 1"
GPU_GROUP = Fault("ops/scan/kernels/heads.py", "index // heads.head_tiles_per_group", "0", GROUP)
FAULTS = {
    "cpu": {
        "mask": Fault("ops/scan/cpu/chunk.py", "np.tri(sums.shape[-2],", "np.tri(sums.shape[-2], k=1,", MASK),
        "group": Fault("ops/scan/cpu/chunk.py", "self.read(arrays[name])", "self.read(arrays[name])[:, [0, 0]]", GROUP),
        "hand-over": Fault("ops/scan/cpu/forward.py", "chunk.advance(state)", "chunk.advance(state.copy())", MASK),
        "tail": Fault("ops/scan/cpu/sequences.py", "min(at + CHUNK, self.stop)", "at + CHUNK", TAIL),
        "summaries with saved states": Fault(
            "ops/scan/plan/hopper.py", "plain if RESUME in", "plain if None in", "bits_of_y", "ops/scan/test_plans.py"
        ),
    },
    "portable": {
        "mask": Fault("ops/scan/kernels/portable/buffers.py", "int(not diagonal)", "0", MASK),
        "group": GPU_GROUP,
        "hand-over": Fault(
            "ops/scan/kernels/portable/chunk_scan.py",
            "        _advance(state, kernel, decays)",
            "        clear(state)",
            MASK,
        ),
        "tail": Fault("ops/scan/kernels/decay.py", "lane_token() + i < count", "lane_token() + i <= count", MASK),
        "shared scores": Fault("ops/scan/kernels/portable/scores.py", " + (token - work.start) // CHUNK", "", MASK),
    },
    "hopper": {
        "mask": Fault("ops/scan/kernels/hopper/scores.py", "cuda.selp(gap > 0, left", "cuda.selp(gap >= 0, left", MASK),
        "group": GPU_GROUP,
        "hand-over": Fault(
            "ops/scan/kernels/schedule.py", "work_range.block - 1 if", "NO_SLOT if", "across_a_cut and 0-2-2"
        ),
        "later chains' summaries": Fault(
            "ops/scan/kernels/combine.py", "start + kernel.block_slots", "start + 1", "across_a_cut and 3-24-1"
        ),
        "tail": Fault(
            "dsl/tiles/boxes.py", "PACKED_WINDOW - count, token + count", "PACKED_WINDOW - 64, token + 64", TAIL
        ),
    },
}


def in_the_backward(file, right, wrong, caught_by="test_every_gradient and 2048"):
    return Fault(file, right, wrong, caught_by, "ops/scan/test_backward.py")


DT, STEP = "ops/scan/kernels/grad_dt.py", ("a_prefill_of_37", "ops/decode/test_step.py")
SHARED_BY_THE_GPUS = {
    "ddt": in_the_backward(DT, "cuda.fma(constants.A, da[i], direct[i])", "direct[i]"),
    "dA": in_the_backward(DT, "cuda.fma(dt[i], da[i], dA)", "dA", "agrees_with_autograd"),
    "dD": in_the_backward(DT, "dD + sums.g_dot_x[i]", "dD"),
    "ddt_bias": in_the_backward(DT, "dbias + ddt", "dbias"),
    "dz": in_the_backward("dsl/tiles/activations.py", "dy * silu_slope(z, opening)", "dy * opening"),
    "dinitial_state": in_the_backward("ops/scan/plan/backward.py", '"final_state": "dinitial_state", ', ""),
    "step": Fault("ops/decode/kernels/decode_step.py", "A, log) * LOG2E)", "A, log))", *STEP),
}
FAULTS["cpu"] |= {
    name: in_the_backward("ops/scan/cpu/backward.py", *change)
    for name, change in {
        "dx": ("dx + chunk.skip * g", "dx"),
        "dB": (" + W.swapaxes(-1, -2) @ C", ""),
        "dC": (" + W @ B", ""),
        "ddt": (" + A * da", ""),
        "dA": ('("dA", dt * da)', '("dA", 0 * da)', "agrees_with_autograd"),
        "dD": ('("dD", g * x)', '("dD", g)'),
        "ddt_bias": ('("ddt_bias", ddt)', '("ddt_bias", v)'),
        "dz": ("(1 + z * (1 - opening))", "1"),
        "dinitial_state": ('arrays:\n            arrays["dinitial_state"][run.sequences] = ', "arrays:\n            "),
    }.items()
} | {"step": Fault("ops/decode/cpu.py", "np.exp(dt[index] * A", "np.exp2(dt[index] * A", *STEP)}
FAULTS["cpu"]["the backward's mask"] = in_the_backward(
    "ops/scan/cpu/chunk.py", "np.tri(sums.shape[-2],", "np.tri(sums.shape[-2], k=1,"
)
FAULTS["portable"] |= {
    "dx": in_the_backward(
        "ops/scan/kernels/portable/chunk_scan.py", "dt(scores, decays, kernel.reverse)", "dt(scores, decays, False)"
    ),
    "dB": in_the_backward(
        "ops/scan/kernels/portable/grad_bc.py", "weigh_by_dt(products, decays, reverse=True)", "pass"
    ),
    "dC": in_the_backward(
        "ops/scan/kernels/portable/grad_bc.py", "if backwards else decay\n", "if backwards else (1.0, 1.0)\n"
    ),
    "unit": in_the_backward("ops/scan/kernels/units.py", "largest < inf", "largest < 0.0", "a_loss_scale"),
    "wide part": in_the_backward(
        "ops/scan/kernels/portable/grad_bc.py", "first[0] + second[0]", "second[0]", "128_col"
    ),
}
FAULTS["hopper"] |= SHARED_BY_THE_GPUS | {
    "dx": in_the_backward(
        "ops/scan/kernels/hopper/scores.py", "output_dt if kernel.reverse else (", "dt if kernel.reverse else ("
    ),
    "dB": in_the_backward("ops/scan/kernels/hopper/grad_bc_consumers.py", "for_B[1] * dt[1]", "for_B[1]"),
    "dC": in_the_backward("ops/scan/kernels/hopper/grad_bc_panels.py", "gap >= _ahead(at)", "gap > _ahead(at)"),
    "unit": in_the_backward("ops/scan/kernels/units.py", "largest < inf", "largest < 0.0", "a_loss_scale"),
}
# Each of the layer's kernels must fail its own tests, and those of a whole model.
IN_THE_LAYER = {
    "conv1d": ("conv1d/kernels/forward.py", "slide(window, kernel, e, x)", "slide(window, kernel, e, total)"),
    "conv1d_backward": ("conv1d/kernels/backward.py", "weights[last * count + e] * g)", "g)"),
    "conv1d_step": ("conv1d/kernels/step.py", "weights[tap], inputs[tap]", "weights[tap], inputs[last]"),
    "rmsnorm": ("rmsnorm/kernels/forward.py", "u[i] * scale * weight[i]", "u[i] * scale"),
    "rmsnorm_backward": ("rmsnorm/kernels/backward.py", "g * weight[i] - u * pull", "g * weight[i]"),
}
for name, (file, right, wrong) in IN_THE_LAYER.items():
    caught_by = "steps" if name == "conv1d_step" else "once"  # each test before it would compile its kernels
    FAULTS["portable"][name] = Fault(f"ops/{file}", right, wrong, caught_by, f"ops/{file.split('/')[0]}")
    if name == "conv1d_step":  # a model's step is the one launch
        continue
    FAULTS["portable"][f"{name} in a model"] = Fault(
        f"ops/{file}",
        right,
        wrong,
        "Bamba and float32 and (parameter_gradients or greedy)",
        "adapters/hf/test_layers.py",
    )
FAULTS["cpu"] |= {
    "conv1d": Fault("ops/conv1d/cpu.py", "self.weight.T[::-1]", "self.weight.T", "forward", "ops/conv1d"),
    "rmsnorm_backward": Fault(
        "ops/rmsnorm/cpu.py", "dnormed - groups.normed * pull", "dnormed", "derivative", "ops/rmsnorm"
    ),
    "mixer": Fault("ops/mixer/plan/parts.py", "weight=weight, live=self.live", "weight=weight", "server", "ops/mixer"),
}
DRAFTS, CHECKPOINTS = ("hard_patterns and fold", "ops/decode"), ("prefix", "ops/scan/test_checkpoints.py")
ROLLBACK = "rejected_drafts", "ops/mixer"
FAULTS["cpu"] |= {
    "rejection": Fault("ops/decode/cpu.py", "accepted[index] - row.pending", "0", *DRAFTS),
    "rollback": Fault("ops/conv1d/cpu.py", "[accepted[index] :][:length]", "[-length:]", *ROLLBACK),
    "checkpoint": Fault("ops/scan/cpu/forward.py", "slice(chunk.start, end)", "chunk", *CHECKPOINTS),
}
FAULTS["portable"] |= {
    "rejection": Fault(
        "ops/decode/kernels/buffered_step.py", "count_or_all(args.accepted, batch, pending)", "pending", *DRAFTS
    ),
    "fold": Fault("ops/decode/kernels/held_state.py", "cuda.fma(low, decay, more[0])", "low + more[0]", *DRAFTS),
    "rollback": Fault("ops/conv1d/kernels/drafts.py", "length if accepted < pending else 0", "0", *ROLLBACK),
    "float32": Fault("dsl/tiles/padded.py", "bits & TF32_BITS", "bits", "strong_decay and float32"),
}
FAULTS["hopper"] |= {
    "checkpoint": Fault("ops/scan/kernels/snapshots.py", "start + narrow(tokens)", "work.stop", *CHECKPOINTS),
    "shared starts": Fault("ops/scan/kernels/schedule.py", "* chains, late)", "* chains, late + 1)", "the_starts_of"),
    "mixed heads": Fault(
        "ops/scan/kernels/hopper/consumers.py", "heads.channel + head_tile * TILE", "head_tile * TILE",
        "80-8 and plain", "ops/scan/test_mixed_heads.py",
    ),
}  # fmt: skip
LIFE, SUMS = ("life_of_a_pool", "ops/mixer/test_pool_lifecycle.py"), ("agrees_with_numpy", "ops/cumsum")
FAULTS["portable"]["cumsum"] = Fault("ops/cumsum/kernels/cumsum.py", "carried += total", "carried = total", *SUMS)
FAULTS["cpu"] |= {
    "cumsum": Fault("ops/cumsum/cpu.py", "dtype=FLOAT64", 'dtype=arrays["a"].dtype', *SUMS),
    "conv1d_backward": Fault("ops/conv1d/cpu.py", "dinputs[read] +=", "dinputs[read] =", "derivative", "ops/conv1d"),
    "conv1d_step": Fault("ops/conv1d/cpu.py", ', "final_state": arrays["state"]})', "})", "steps", "ops/conv1d"),
    "rmsnorm": Fault("ops/rmsnorm/cpu.py", " + options.eps", "", "round_once", "ops/rmsnorm"),
    "ssd_flush": Fault("ops/decode/cpu.py", "not tokens or row.count", "row.count", *DRAFTS),
    "step_buffer": Fault("plan/copies.py", '"target"][...] = 0', '"target"][...] = 1', "cleared", "ops/decode"),
    # These have no kernel of their own, and the GPUs run the same plans.
    "ssd_chunked": Fault(
        "ops/scan/plan/forward.py", '"dt", "delta_a": "log_decay"', '"log_decay", "delta_a": "dt"', "example",
        "ops/scan/test_chunked.py",
    ),
    "mixer_backward": Fault(
        "ops/mixer/plan/sequences.py", 'dfinal_state="dfinal_conv_state",', "", "derivative", "ops/mixer/test_mixer.py"
    ),
    "mixer_step": Fault("ops/mixer/plan/step.py", '"buffer", "accepted")', '"buffer")', *LIFE),
    "mixer_flush": Fault("ops/mixer/plan/step.py", "CONV1D_DRAFTS.plan_into(builder, options, **rollback)", "", *LIFE),
}  # fmt: skip
APART, NO_GRADIENT = (
    (caught_by, "ops/test_documents.py") for caught_by in ("changes_a_bit and conv1d", "no_gradient and conv1d")
)
FAULTS["cpu"] |= {
    "documents": Fault("plan/documents.py", "labels[:, :1]) != 0", "labels[:, :1]) > 1", *APART),
    "padding": Fault("plan/documents.py", "marks[labels < 0]", "marks[labels < -9]", *NO_GRADIENT),
}
FAULTS["portable"] |= {
    "documents": Fault("plan/kernels/documents.py", "changes = label !=", "changes = label > 1 +", *APART),
    "padding": Fault("plan/kernels/documents.py", "if label < 0 else", "if label < -9 else", *NO_GRADIENT),
}
RESIDUAL_NORM, ONE_TOKEN = (
    ("(times_x and bfloat16 and 4096) or derivative", "ops/rmsnorm/test_add_rmsnorm.py"),
    "ops/mixer/test_step.py",
)
IN_A_MODEL, LAYER_STEP = (
    ("Bamba and float32 and parameter_gradients", "adapters/hf/test_layers.py"),
    "ops/decode/kernels/layer_step.py",
)
for backend, name, *change in [
    ("cpu", "add_rmsnorm", "ops/rmsnorm/cpu.py", 'total + arrays["z"]', 'total + 0.98 * arrays["z"]'),
    ("cpu", "add_rmsnorm_backward", "ops/rmsnorm/cpu.py", 'du + arrays["z"].astype(du.dtype)', "du"),
    ("portable", "add_rmsnorm", "ops/rmsnorm/kernels/forward.py", "x + z if", "x + 0.98 * z if"),
    ("portable", "add_rmsnorm_backward", "ops/rmsnorm/kernels/backward.py", "= du + z", "= du"),
]:
    FAULTS[backend] |= {name: Fault(*change, *RESIDUAL_NORM), f"{name} in a model": Fault(*change, *IN_A_MODEL)}
FAULTS["cpu"]["A_log"] = Fault("ops/mixer/cpu.py", ' * arrays.get("factor", 1)', "", "as_stored", ONE_TOKEN)
FAULTS["portable"] |= {
    "A_log": Fault("ops/mixer/kernels/rates.py", "A * factor", "A", "as_stored", ONE_TOKEN),
    "a team's squares": Fault(
        LAYER_STEP, "share_with_block(squares, 0)", "share_with_block(squares / 1.1, 0)", "real_sizes", ONE_TOKEN
    ),
    "a team's B and C": Fault(LAYER_STEP, "if index >= kernel.threads:", "if index < 0:", "real_sizes", ONE_TOKEN),
    "a stale letter": Fault(
        "dsl/ptx/letters.py", "(wanted, address, (0,", "(0, address, (0,", "earlier_letter", ONE_TOKEN
    ),
    "the step in a model": Fault(
        LAYER_STEP, "A), A)", "A), 0.0) * 0.0", "Bamba and float32 and greedy", "adapters/hf/test_layers.py"
    ),
}
ANY_ORDER, POOL = ("any_order", "ops/pool/test_any_order.py"), "ops/pool/plan.py"
USED_ROW = "goes_on_in_a_used_row", "ops/pool/test_pool.py"
IN_TURNS, HEADERS = ("in_turns and float32-80", "ops/pool/test_pool.py"), "ops/decode/kernels/headers.py"
FAULTS["cpu"] |= {
    "a reused row": Fault("ops/decode/cpu.py", "header[dropped[dropped >= 0]] = 0", "del dropped", *ANY_ORDER),
    "the next turn": Fault(POOL, '"initial_state_indices", "checkpoint_indices"', '"checkpoint_indices"', *ANY_ORDER),
    "a copy's target": Fault(POOL, '"initial_state_indices", "state_indices")', '"initial_state_indices")', *ANY_ORDER),
    "a written row": Fault(POOL, '_empty_buffer(builder, operands, dropped="state_indices")', "", *ANY_ORDER),
    "accept": Fault(POOL, "plan_acceptance(builder, operands)", "", *ANY_ORDER),
}
FAULTS["portable"] |= {
    "leftovers": Fault(LAYER_STEP, "if leftovers > 0:", "if leftovers > 99:", *IN_TURNS),
    "leftovers' ring": Fault("ops/decode/kernels/leftovers.py", "ring_start + slot", "slot", *IN_TURNS),
    "leftovers twice": Fault(LAYER_STEP, "if leftovers != 0:", "if leftovers < -9:", *IN_TURNS),
    "a kept row dropped": Fault(HEADERS, "repeats += _row_at(args, earlier) == row", "repeats += 0", *USED_ROW),
    "accept": Fault(HEADERS, "count_or_all(args.accepted, cuda.blockIdx.x, drafts)", "drafts", *USED_ROW),
    "a copy of padding": Fault("ops/pool/kernels/copy_rows.py", "== NO_ROW):", "< NO_ROW):", *USED_ROW),
}
DECAYS = "ops/scan/test_log_decay.py"
for backend, name, *change, caught_by in [
    ("cpu", "dlog_decay", "ops/scan/cpu/backward.py", "None], da)", "None], 1.05 * da)", "linear_attention"),
    ("cpu", "log_decay's marks", "plan/documents.py", "    if takes_marks:", "    if False:", "documents"),
    ("cpu", "a step's log_decay", "ops/decode/cpu.py", " + log_decay[index]", "", "steps"),
    ("portable", "dlog_decay", DT, "da[i] if first + i", "1.05 * da[i] if first + i", "linear_attention"),
    ("portable", "log_decay's marks", "plan/kernels/documents.py", "takes_marks != 0", "takes_marks < 0", "documents"),
    ("portable", "a step's log_decay", "ops/decode/kernels/decode_step.py", "(dt, A, log)", "(dt, A, 0.0)", "steps"),
]:
    FAULTS[backend][name] = Fault(*change, caught_by, DECAYS)
AHEAD, IN_A_STEP = "look_ahead and 63", "goes_on_as_another"
MAMBA3, AROUND, IN_GRAD_QK = "ops/mamba3/cpu.py", "ops/mamba3/kernels", "ops/scan/kernels/hopper/grad_qk_sides.py"
for backend, name, *change, caught_by in [
    ("cpu", "mamba3", MAMBA3, "+= terms.earlier[1:]", "+= terms.earlier[:-1]", AHEAD),
    ("cpu", "mamba3_backward", MAMBA3, "dadded = dangle + torques", "dadded = torques", AHEAD),
    ("cpu", "mamba3_step", MAMBA3, "ssm.astype(dtype) + earlier *", "ssm.astype(dtype) + own *", IN_A_STEP),
    ("portable", "the look-ahead", f"{AROUND}/phases.py", "min(CHUNK + 1, span", "min(CHUNK, span", AHEAD),
    ("portable", "mamba3_step", f"{AROUND}/step.py", "earlier * last_x", "own * last_x", IN_A_STEP),
    (
        "portable",
        "a NaN angle",
        f"{AROUND}/carry_states.py",
        "cuda.fma(totals[i], 0.0, phase)",
        "phase",
        "nan and angles",
    ),
    ("portable", "the states' torques", "ops/scan/kernels/torques.py", "second += torque", "second -= torque", AHEAD),
    ("hopper", "the prologue", "ops/scan/kernels/hopper/rotation.py", " + 2 * (token & 2)", "", AHEAD),
    ("hopper", "pairs across the middle", IN_GRAD_QK, "exp2(middle - logs[e]) * dt[e]", "dt[e]", "any_decay and 400"),
]:
    FAULTS[backend][name] = Fault(*change, caught_by, "ops/mamba3/test_hard_cases.py")
PROLOGUE, CUT = "ops/scan/kernels/hopper/convolution.py", "every_kind_of_cut and 0-3"
for name, *change, caught_by in [
    ("the window between chunks", PROLOGUE, "first == 0, before[i]", "first < 0, before[i]", CUT),
    ("the window at a cut", PROLOGUE, "if work.first_chunk > 0:", "if work.first_chunk > 99:", CUT),
    ("the x that the backward keeps", PROLOGUE, "address, pairs[i])", "address, pairs[i & 14])", CUT),
    ("a later document's window", PROLOGUE, "row_tokens == 0 or", "row_tokens >= 0 or", "first_document"),
    ("the tokens past the end", PROLOGUE, "if count < CHUNK:", "if count < 0:", "overflow"),
]:
    FAULTS["hopper"][name] = Fault(*change, caught_by, "ops/mixer/test_convolving.py")
FAULTS["hopper"]["a replay in place"] = Fault(
    "ops/scan/plan/schedule.py", "handover == REPLAY and not may_replay", "False", "one_packed_prompt"
)
