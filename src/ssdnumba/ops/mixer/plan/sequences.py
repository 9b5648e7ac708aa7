"""Plans the mixer over whole sequences, forward and backward. Where that is faster, the scan convolves x itself."""

from collections.abc import Mapping
from typing import Any

from ssdnumba.dtypes import DType
from ssdnumba.ops.conv1d.plan import CONV1D, CONV1D_BACKWARD
from ssdnumba.ops.mixer.plan.parts import Given, Mixer, check_pools, parts_of, plan_rates
from ssdnumba.ops.rmsnorm.plan import RMSNORM_BACKWARD
from ssdnumba.ops.scan.plan import SSD, SSD_BACKWARD, against_convolving, kept_states
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import Operand
from ssdnumba.plan.operation import Call, Verdict
from ssdnumba.runtime.driver import Gpu
from ssdnumba.spec.op_spec import Results, Sizes

_CHANNEL_AXES = {"x": 2, "weight": 0, "bias": 0, "initial_state": 1, "final_state": 1}  # of the convolution's operands


def _of_x_and_BC(mixer: Mixer, convolution: Given) -> tuple[Given, Given]:
    of_x, of_BC = dict(convolution), dict(convolution)
    for name, axis in _CHANNEL_AXES.items():
        if operand := convolution.get(name):
            of_x[name], of_BC[name] = mixer.apart(operand, axis)
    return of_x, of_BC


def _obstacle(mixer: Mixer, given: Given) -> str | None:
    """Why x is convolved before a scan that also gets these operands, if so."""
    if "mask" in mixer.operands:
        return "there is a mask"
    if mixer.options["activation"] is None:
        return "there is no activation"
    given = mixer.scan | mixer.xBC_of(mixer.xBC) | mixer.named("conv_weight") | given
    operands = {name: operand for name, operand in given.items() if operand}
    return against_convolving(mixer.builder, Call(operands, mixer.sizes, SSD.spec.read_options(mixer.options)))


def _with_reason(verdict: Verdict, obstacle: str | None) -> Verdict:
    if verdict.backend != "hopper":
        return verdict
    where = f"before the scan, since {obstacle}" if obstacle else "inside the scan"
    return verdict._replace(reason=f"{verdict.reason}; x is convolved {where}")


def _convolve_all(mixer: Mixer, convolution: Given) -> Given:
    """Returns the scan's inputs."""
    convolved = mixer.like(mixer.xBC)
    CONV1D.plan_into(mixer.builder, mixer.options, **convolution, out=convolved, live=mixer.live)
    return mixer.xBC_of(convolved)


def _convolve_B_and_C(mixer: Mixer, convolution: Given) -> Given:
    """Returns the scan's inputs, with what it needs to convolve x."""
    of_x, of_BC = _of_x_and_BC(mixer, convolution)
    x, BC = mixer.apart(mixer.xBC)
    convolved = mixer.like(BC)
    CONV1D.plan_into(mixer.builder, mixer.options, **of_BC, out=convolved, live=mixer.live)
    for_x = {"conv_weight": of_x["weight"], "conv_bias": of_x["bias"], "initial_conv_state": of_x["initial_state"]}
    return mixer.BC_of(convolved) | for_x | {"x": mixer.by_head(x)}


def plan_forward(builder: Builder, call: Call) -> Verdict:
    mixer = Mixer(builder, call)
    check_pools(call.operands, "final_conv_state", "final_state")
    rows = mixer.named("state_indices", "initial_state_indices", "checkpoint_offsets", "checkpoint_indices")
    convolution = mixer.convolution | rows | mixer.named(final_state="final_conv_state")
    states = rows | mixer.named("final_state")
    has_norm = "norm_weight" in call.operands
    obstacle = _obstacle(mixer, states | mixer.named("out")) if has_norm else "the scan has the gate"
    inputs = _convolve_all(mixer, convolution) if obstacle else _convolve_B_and_C(mixer, convolution)
    verdict = mixer.scan_and_normalise(SSD, inputs | states)
    if not obstacle and convolution["final_state"]:  # only now, since they may overwrite those that the scan reads
        CONV1D.plan_into(builder, mixer.options, **_of_x_and_BC(mixer, convolution)[0])
    return _with_reason(verdict, obstacle)


def plan_backward(builder: Builder, call: Call) -> Verdict:
    """It recomputes the convolution and y. Each part writes its gradient straight into the projection's layout."""
    mixer = Mixer(builder, call)
    dz, dxBC, ddt = parts_of(call.operands["dzxbcdt"], call.sizes)
    obstacle = "y and the states were saved" if mixer.saved_y else _obstacle(mixer, mixer.named("dy", out="dy"))
    inputs = _convolve_all(mixer, mixer.convolution) if obstacle else _convolve_B_and_C(mixer, mixer.convolution)
    if not obstacle:
        inputs["convolved_x"] = mixer.by_head(mixer.like(mixer.z))
    dconvolved, dscanned = mixer.like(mixer.xBC), mixer.by_head(mixer.like(mixer.z))

    def through_norm(y: Operand, dy: Operand) -> None:
        given = mixer.named("dy", weight="norm_weight", dweight="dnorm_weight") | {"x": y.merged(2), "dx": dy.merged(2)}
        RMSNORM_BACKWARD.plan_into(builder, mixer.options, **given, z=mixer.z, dz=dz, live=mixer.live)

    given = mixer.scan | inputs | mixer.named("dfinal_state", "dD", "ddt_bias", "dinitial_state")
    given |= mixer.xBC_of(dconvolved, "d")
    dA = mixer.like(mixer.operands["A"]) if call.options.A_is_log else call.operands["dA"]
    y = mixer.saved_y and mixer.by_head(mixer.saved_y)
    verdict = SSD_BACKWARD.plan_into(builder, mixer.options, through_norm, **given, y=y, dy=dscanned, ddt=ddt, dA=dA)
    if call.options.A_is_log:
        plan_rates(builder, call.operands["A"], call.operands["dA"], factor=dA)
    gradients = mixer.named(
        dfinal_state="dfinal_conv_state",
        dweight="dconv_weight",
        dbias="dconv_bias",
        dinitial_state="dinitial_conv_state",
    )
    CONV1D_BACKWARD.plan_into(builder, mixer.options, **mixer.convolution | gradients, dy=dconvolved, dx=dxBC)
    return _with_reason(verdict, obstacle)


def kept_for_backward(gpu: Gpu | None, sizes: Sizes, dtypes: Mapping[str, DType], options: Any) -> Results:
    """The scan's states, and its y for the norm's gradient. Without a norm the scan has the gate."""
    dtype = dtypes["zxbcdt"]
    of_scan = dict.fromkeys(("x", "B", "C") if "norm_weight" in dtypes else ("x", "B", "C", "z"), dtype)
    kept = kept_states(gpu, sizes, {**dtypes, **of_scan}, options)
    rows = sizes["batch"] if kept["saved_states"][0][0] else 0
    return kept | {"saved_y": ((rows, sizes["seqlen"], sizes["inner"]), dtype)}
