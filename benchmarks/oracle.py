"""Checks results before they are timed. The NumPy reference would take minutes, so this is float64 in torch."""

import torch

from benchmarks.cases import Tensors
from ssdnumba.accuracy import BOUNDS
from ssdnumba.runtime.torch_views import torch_dtypes

CHUNK = 256


def scan(tensors: Tensors, chunk: int = CHUNK) -> tuple[torch.Tensor, torch.Tensor]:
    """With softplus, unless `log_decay` is given. It is differentiable."""
    x, dt, B, C = (tensors[name] for name in ("x", "dt", "B", "C"))
    if "log_decay" in tensors:
        dt, logs = dt.double(), tensors["log_decay"].double()
    else:
        dt = torch.nn.functional.softplus(dt.double() + tensors["dt_bias"].double())
        logs = dt * tensors["A"].double()
    group = torch.arange(x.shape[2], device=x.device) // (x.shape[2] // B.shape[2])
    state, outputs = dt.new_zeros(len(x), *x.shape[2:], B.shape[3]), []
    state = state + tensors.get("initial_state", 0)
    for parts in zip(*(tensor.split(chunk, 1) for tensor in (x, dt, logs, B, C)), strict=True):
        u, step, log, b, c = (part.double().transpose(1, 2) for part in parts)
        sums, u = log.cumsum(-1)[..., None], u * step[..., None]
        between = (sums - sums.mT).tril().exp().tril()
        outputs.append(((c @ b.mT)[:, group] * between) @ u + sums.exp() * (c[:, group] @ state.mT))
        state = state * sums[:, :, -1:].exp() + (u * (sums[:, :, -1:] - sums).exp()).mT @ b[:, group]
    y = torch.cat(outputs, 2).transpose(1, 2)
    y = y + tensors["D"].double().view(x.shape[2], -1) * x if "D" in tensors else y
    return y * torch.nn.functional.silu(tensors["z"].double()) if "z" in tensors else y, state


def mamba3(tensors: Tensors) -> torch.Tensor:
    """y, as a scan whose weights look one token ahead. It is differentiable."""
    x, dt, mix = tensors["x"].double(), tensors["dt"].double(), tensors["trap"].double().sigmoid()
    angles = (dt[..., None] * torch.pi * tensors["angles"].double().tanh()).cumsum(1)
    width, ahead = 2 * angles.shape[3], torch.nn.functional.pad(((1 - mix) * dt)[:, 1:], (0, 0, 0, 1))

    def turned(name: str) -> torch.Tensor:
        values = tensors[name].double().repeat_interleave(x.shape[2] // tensors[name].shape[2], 2)
        values = values + tensors[f"{name}_bias"].double()
        pairs = torch.complex(values[..., 0:width:2], values[..., 1:width:2]) * (1j * angles).exp()
        return torch.cat([torch.view_as_real(pairs).flatten(3), values[..., width:]], 3)

    k, q = turned("B"), turned("C")
    y = scan({"x": x, "dt": mix * dt + ahead, "log_decay": tensors["log_decay"], "B": k, "C": q})[0]
    y = y + (tensors["D"].double() - ahead * (q * k).sum(3))[..., None] * x
    return y * torch.nn.functional.silu(tensors["z"].double()) if "z" in tensors else y


def conv1d(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """With SiLU."""
    padded = torch.nn.functional.pad(x.double(), (0, 0, weight.shape[1] - 1, 0))
    taps = (padded[:, tap : tap + x.shape[1]] * column for tap, column in enumerate(weight.double().T))
    return torch.nn.functional.silu(sum(taps, bias.double()))


def rmsnorm(
    x: torch.Tensor, weight: torch.Tensor, z: torch.Tensor | None, group_size: int, eps: float = 1e-5
) -> torch.Tensor:
    groups = (x.double() * (1 if z is None else torch.nn.functional.silu(z.double()))).unflatten(-1, (-1, group_size))
    return (groups * (groups.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2) * weight.double()


def mixer(tensors: Tensors, headdim: int, ngroups: int) -> torch.Tensor:
    """The gate comes before the norm, if there is one."""
    nheads = len(tensors["A"])
    z, xBC, dt = tensors["zxbcdt"].tensor_split([nheads * headdim, -nheads], -1)
    x, BC = conv1d(xBC, tensors["conv_weight"], tensors["conv_bias"]).tensor_split([nheads * headdim], -1)
    B, C = BC.unflatten(-1, (2, ngroups, -1)).unbind(2)
    y = scan(tensors | {"x": x.unflatten(-1, (nheads, headdim)), "dt": dt, "B": B, "C": C})[0].flatten(2)
    if "norm_weight" not in tensors:
        return y * torch.nn.functional.silu(z.double())
    return rmsnorm(y, tensors["norm_weight"], z, z.shape[2] // ngroups)


def require_close(name: str, got: torch.Tensor, want: torch.Tensor, head_axis: int | None, bound: float) -> float:
    axes = [axis for axis in range(want.ndim) if axis != head_axis]
    error = float(((got - want).square().sum(axes) / want.square().sum(axes)).sqrt().max())
    if not error <= bound:
        raise AssertionError(f"{name} is wrong: relative error {error:.1e}, bound {bound:.0e}")
    return error


def check_forward(tensors: Tensors, y: torch.Tensor, state: torch.Tensor, chunk: int = CHUNK) -> float:
    """The largest error of any head."""
    bound, (want_y, want_state) = BOUNDS[torch_dtypes()[y.dtype]].outputs, scan(tensors, chunk)
    return max(require_close("y", y, want_y, 2, bound), require_close("the final state", state, want_state, 1, bound))


def check_gradients(
    tensors: Tensors, dy: torch.Tensor, gradients: tuple[torch.Tensor, ...], constants: Tensors | None = None
) -> float:
    """The largest error of any head or group, or of any parameter's whole vector."""
    leaves = {name: tensor.double().requires_grad_() for name, tensor in tensors.items()}
    expected = torch.autograd.grad(scan((constants or {}) | leaves)[0], list(leaves.values()), dy.double())
    bounds = BOUNDS[torch_dtypes()[dy.dtype]]
    return max(
        require_close(
            f"the gradient of {name}",
            got,
            want,
            *((2, bounds.gradients) if got.ndim > 1 else (None, bounds.parameter_gradients)),
        )
        for name, got, want in zip(leaves, gradients, expected, strict=True)
    )
