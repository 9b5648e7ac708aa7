"""One small call of each public function on torch tensors, for what must hold for them all."""

import inspect

import torch
from torch.utils._pytree import tree_leaves

import ssdnumba
from ssdnumba.ops.mamba3.spec import parts_of
from ssdnumba.plan.catalogue import OPERATIONS

SIZES = {"batch": 2, "nseqs": 2, "pool": 2, "...": 2, "seqlen": 70, "nchunks": 2, "chunk": 40}
SIZES |= {"nheads": 8, "headdim": 16, "ngroups": 1, "dstate": 16, "inner": 128, "channels": 160, "row": 296}
SIZES |= {"width": 4, "length": 3, "nangles": 4}
OPTIONS = {"headdim": 16, "ngroups": 1, "dtype": "bfloat16", "dt_softplus": True, "activation": "silu"}
OPTIONAL = {"conv_bias", "bias", "z", "norm_weight", "residual"}


def call_of(function, device):
    """Its arguments, from its specification: the same values each time."""
    spec, random = OPERATIONS[function].spec, torch.Generator().manual_seed(0)
    arguments = {name: value for name, value in OPTIONS.items() if name in inspect.signature(function).parameters}
    for name, arg in spec.args.items():
        if name != "buffer" and (name in OPTIONAL or not arg.optional):
            axes = (arg.axes or spec.args[arg.like].axes).split("|")[0].split()
            values = torch.randn([SIZES[axis] for axis in axes], generator=random)
            values = -values.abs() if name in ("A", "delta_a", "log_decay") else values
            arguments[name] = values.to(device, torch.float32 if name.startswith(("A", "state")) else torch.bfloat16)
    if function is ssdnumba.mamba3_step:
        arguments["state"] = tuple(map(arguments.pop, parts_of("state")))
    if function is ssdnumba.ssd_flush:
        arguments["buffer"] = _buffer_after(ssdnumba.ssd_step, device)
    if function is ssdnumba.mixer_flush:
        arguments["buffer"] = _buffer_after(ssdnumba.mixer_step, device)
    return arguments


def _buffer_after(step, device):
    arguments = call_of(step, device)
    step(**arguments, buffer=(buffer := ssdnumba.step_buffer(arguments["state"], 1, "bfloat16")))
    return buffer


def results_of(function, arguments):
    """What it returns, and the states that it updates."""
    found = tree_leaves([function(**arguments), arguments.get("state"), arguments.get("conv_state")])
    return [each for each in found if each is not None]
