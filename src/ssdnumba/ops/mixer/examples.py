"""Calls that reach the kernels which only the mixer's planners choose."""

from collections.abc import Iterator

from ssdnumba.dtypes import FLOAT32
from ssdnumba.ops.mixer.plan import MIXER, MIXER_BACKWARD, MIXER_STEP, step_sizes
from ssdnumba.plan.catalogue import CHECKPOINTS, Example, Model, example, misaligned

_HEADS = 8  # their rows are aligned


def mixer_examples(model: Model) -> Iterator[Example]:
    """Their plans name the scan that convolves x, whether or not they choose it."""
    inner = _HEADS * model.headdim
    channels = inner + 2 * model.dstate
    sizes = model._asdict() | {"batch": 1, "nseqs": 1, "seqlen": 64, "nheads": _HEADS, "final_length": model.width}
    sizes |= {"inner": inner, "channels": channels, "row": inner + channels + _HEADS}
    for checkpoints in ({}, CHECKPOINTS | {"final_conv_state": FLOAT32}):
        yield example(MIXER, sizes, model.dtype, {"norm_weight": model.dtype} | checkpoints, headdim=model.headdim)
    if model.backward:
        yield example(MIXER_BACKWARD, sizes, model.dtype, headdim=model.headdim)


def step_examples(model: Model) -> Iterator[Example]:
    sizes = step_sizes(model) | {"length": model.width}
    for state in (model.dtype, FLOAT32):
        dtypes = {"state": state}
        call = example(MIXER_STEP, sizes, model.dtype, dtypes, headdim=model.headdim, A_is_log=True)
        yield from (call, misaligned(call))
