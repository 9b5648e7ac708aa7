"""Judges a family by its results on a tiny layer: what ssdnumba may replace in it, and why not the rest."""

import copy
import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ssdnumba_adapters._patches import Patcher, Patches
from ssdnumba_adapters.transformers.attention import as_masks
from ssdnumba_adapters.transformers.blocks import Blocks, Norms
from ssdnumba_adapters.transformers.families import Family
from ssdnumba_adapters.transformers.functions import CONVOLUTION, REPLACEMENTS, SCAN, Function, replacement_for
from ssdnumba_adapters.transformers.layer import Fusion, fused_forward, is_kernelized
from ssdnumba_adapters.transformers.originals import Binding, Originals, as_function, is_original, originals_of

TOLERANCE = 1e-4  # relative, in float32


@dataclass
class Support:
    family: Family
    functions: dict[str, Function] = field(default_factory=dict)  # ours, for the layer's own code
    fusion: Fusion | None = None
    forward: Function | None = None
    obstacle: str | None = None  # to the fast path
    attention_takes_masks: bool = True
    norms: Norms | None = None
    blocks: Blocks | None = None
    norm_obstacle: str | None = None  # to one of those two

    def __post_init__(self) -> None:
        self._module = self.family.module
        classes: list[Any] = [each for each in vars(self._module).values() if inspect.isclass(each)]
        self._blocks = tuple(each for each in classes if each.__name__.endswith(("Layer", "Block", "Mixer")))
        self._trusted = [each.forward for each in self._blocks if is_original(each.forward)]

    def layer_patches(self) -> Patches:
        patches: Patches = {(self._module, name): function for name, function in self.functions.items()}
        return patches | ({} if self.forward is None else {(self.family.layer, "forward"): self.forward})

    def norm_patches(self) -> Patches:
        patches: Patches = {} if self.norms is None else {(self.norms.kind, "forward"): self.norms.forward}
        return patches | ({} if self.blocks is None else self.blocks.patches())

    def reaches(self, name: str) -> bool:
        """Whether the layers call our function of that name, with nothing around it."""
        return name in self.functions and getattr(self._module, name) is self.functions[name]

    def surely_takes_seq_idx(self, stack: Any) -> bool:
        """Whether only known code lies between the stack and our kernels."""
        trusted = [self.forward, *self._trusted, *(self.blocks.forwards.values() if self.blocks else ())]
        for module in stack.modules():
            if isinstance(module, self._blocks):
                if "forward" in module.__dict__ or is_kernelized(module) or type(module).forward not in trusted:
                    return False
            elif "A_log" in module._parameters:
                return False
        return self.reaches(CONVOLUTION) and self.reaches(SCAN)


ENABLED: dict[str, Support] = {}  # by family


@contextmanager
def _patched(patches: Patches) -> Iterator[None]:
    patcher = Patcher()
    patcher.apply(patches)
    try:
        yield
    finally:
        patcher.restore()


def _require_same(what: str, found: list[Tensor], expected: list[Tensor]) -> None:
    for got, want in zip(found, expected, strict=True):
        if got.shape != want.shape or not (got - want).norm() <= TOLERANCE * want.norm():
            raise ValueError(f"{what} gives other results than its own code")


def _torch_function(value: Any) -> Function:
    """Beneath the wrapper that may choose mamba-ssm's."""
    return inspect.unwrap(as_function(value))  # type: ignore[no-any-return]


def _check_function(name: str, ours: Function, theirs: Function) -> None:
    """As the layers call it."""
    x, dt, B, C, state = (torch.randn(2, *shape) for shape in [(9, 4, 3), (9, 4), (9, 2, 5), (9, 2, 5), (4, 3, 5)])
    A, D, bias, weight = -torch.rand(4), torch.randn(4), torch.randn(4), torch.randn(4, 4)

    def results(function: Function) -> list[Tensor]:
        if name == CONVOLUTION:
            return [function(dt.mT, weight, bias, activation="silu")]
        if name == SCAN:
            options = {"initial_states": state, "dt_limit": (0.3, 1.5), "return_final_states": True}
            return list(function(x, dt, A, B, C, chunk_size=4, D=D, dt_bias=bias, dt_softplus=True, **options))
        sizes, by_channel = dt[:, 0, :, None].expand(2, 4, 3), [each[:, None].expand(4, 3) for each in (D, bias)]
        inputs = updated, *_ = state.clone(), x[:, 0], sizes, A[:, None, None].expand(4, 3, 5), B[:, 0], C[:, 0]
        return [function(*inputs, by_channel[0], dt_bias=by_channel[1], dt_softplus=True, z=x[:, 1]), updated]

    if name != "mamba2_split_conv1d_scan_combined":  # it has no form in torch
        _require_same(f"our {name}", results(ours), results(theirs))


def _tiny_layers(family: Family, config: Any, names: frozenset[str]) -> list[Any]:
    """Every float is changed, so that a neutral default hides no arithmetic. Then each flag in turn is flipped."""
    layer = next(each for each in family.stack(config).float().modules() if isinstance(each, family.layer))
    for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
        tensor.normal_(-2 if name == "dt_bias" else float(name.startswith(("norm", "mup"))), 0.3)
    layer.time_step_limit, flags = (0.08, 0.3), []
    for path, module in (("", layer), ("norm", layer.norm)):
        for name, value in vars(module).items():
            if type(value) is float:
                setattr(module, name, 0.6 * value + 0.1)
            elif type(value) is bool and name in names and name != "training":
                flags.append((path, name, not value))
    layers = [layer]
    for path, name, value in flags:
        layers.append(copy.deepcopy(layer))
        setattr(layers[-1].get_submodule(path), name, value)
    return layers


def _results(layer: Any, forward: Function, config: Any) -> list[Tensor]:
    """Of training, a padded prefill, its continuation and two steps, with what those leave in the cache.

    On one row, since the step of FalconH1 in 5.17 broadcasts its rows against each other.
    """
    from transformers import DynamicCache

    random, cache = torch.Generator().manual_seed(0), DynamicCache(config=config)
    hidden = torch.randn(1, 14, config.hidden_size, generator=random, dtype=torch.float32)
    mask = torch.tensor([[0, 0, 1, 1, 0, 1, 1]])
    found = [forward(layer.train(), hidden, None, None), forward(layer.eval(), hidden[:, :7], cache, mask)]
    found += [forward(layer, part, cache, None).view_as(part) for part in hidden[:, 7:].split([5, 1, 1], 1)]
    kept = [value for value in vars(cache.layers[0]).values() if isinstance(value, Tensor)]
    return [*found, cache.layers[0].conv_states[0], cache.layers[0].recurrent_states[0], *(t.float() for t in kept)]


def _attention_takes_masks(family: Family) -> bool:
    """Whether a second document's results ignore the first, with the Mamba-2 layers silenced."""
    stack = family.stack(family.tiny_config()).float().eval()
    for name, parameter in stack.named_parameters():
        parameter.normal_(std=0.0 if "out_proj" in name else 0.5)
    masks = as_masks(stack, None, None, 0, torch.tensor([[0, 0, 2, 2]] * 2))
    hidden = stack(torch.tensor([[1, 2, 3, 4], [5, 6, 3, 4]]), attention_mask=masks, use_cache=True).last_hidden_state
    return bool((hidden[0, 2:] - hidden[1, 2:]).norm() <= TOLERANCE * hidden.norm())


def _check(support: Support, originals: Originals) -> None:
    """Fills in `support` as far as the checks hold. It runs no other library's code."""
    family, module, theirs = support.family, support.family.module, originals.forward.value
    replaced = {name: value for name in REPLACEMENTS if is_original(value := getattr(module, name))}
    ours = {name: replacement_for(name, value) for name, value in replaced.items()}
    for name, value in replaced.items():
        _check_function(name, ours[name], _torch_function(value))
    if foreign := originals.foreign:
        support.functions = dict(ours)
        raise ValueError(f"{foreign[0]} was wrapped or replaced before enable(); call that first")

    config = family.tiny_config()
    layers, bindings = _tiny_layers(family, config, originals.names), originals.of_layer
    dispatching = [each for each in bindings if each.name in (*REPLACEMENTS, "causal_conv1d_update")]
    with _patched({(module, each.name): _torch_function(each.value) for each in dispatching}):
        expected = [_results(layer, theirs, config) for layer in layers]
        with _patched({(module, name): function for name, function in ours.items()}):
            for layer, results in zip(layers, expected, strict=True):
                _require_same("the layer on our functions", _results(layer, theirs, config), results)
    support.functions = dict(ours)

    watched = tuple(Binding(owner, name, ours.get(name, value)) for owner, name, value in bindings)
    fusion = Fusion(
        norm_class=getattr(module, family.norm_name),
        of_layer=frozenset(dir(layers[0])),
        of_norm=frozenset(vars(layers[0].norm)),
        functions=watched,
        cache_methods=originals.of_cache,
    )

    def fused(layer: Any, hidden: Tensor, cache: Any, mask: Tensor | None) -> Any:
        return fusion.run(layer, fusion.parameters_of(layer), hidden, cache, 0, mask, None)

    for layer, results in zip(layers, expected, strict=True):
        _require_same("one fused call", _results(layer, fused, config), results)
    support.fusion, support.forward = fusion, fused_forward(theirs, fusion)


def _checked_norms(family: Family) -> Norms:
    kind = family.plain_norm
    if not is_original(kind.forward):
        raise ValueError(f"{kind.__name__}.forward was wrapped or replaced before enable()")
    norm, x = kind(8, 0.3).float(), torch.randn(3, 2, 8, dtype=torch.float32)
    norm.weight.normal_()
    norms = Norms(kind, promotes=kind.forward(norm, x.bfloat16()).dtype == torch.float32)
    _require_same("our norm", [norms.forward(norm, x)], [kind.forward(norm, x)])
    return norms


def _checked_blocks(support: Support, norms: Norms) -> Blocks:
    """Without a cache, and through one."""
    from transformers import DynamicCache

    family, ids = support.family, torch.tensor([[1, 2, 3, 4, 5]])
    stack = family.stack(family.tiny_config()).float().eval()
    for parameter in stack.parameters():
        parameter.normal_(std=0.5)
    blocks = Blocks(family, norms, stack)

    def results(forward: Function) -> list[Tensor]:
        cache = {blocks.cache_name: DynamicCache(config=stack.config)}
        cached = [forward(stack, part, use_cache=True, **cache) for part in ids.split(4, 1)]
        return [each.last_hidden_state for each in (forward(stack, ids, use_cache=False), *cached)]

    with _patched(support.layer_patches()):
        expected = results(family.stack.forward)
        with _patched({(norms.kind, "forward"): norms.forward} | blocks.patches()):
            _require_same("a model with our residual sums", results(blocks.stack_forward), expected)
    return blocks


def _why(error: Exception, what: str) -> str:
    return str(error) if type(error) is ValueError else f"a tiny {what} raises {error!r}"


@functools.lru_cache(64)
def _checked(family: Family, originals: Originals, code: tuple[Function, ...]) -> Support:
    """`code` is the rest of what a whole model runs. A change to any of it is checked anew."""
    support = Support(family)
    with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        try:
            _check(support, originals)
        except Exception as error:  # code that has changed may raise anything
            support.obstacle = _why(error, "layer")
        can_run = support.functions and not originals.foreign and all(is_original(each, "torch") for each in code)
        try:
            support.norms = _checked_norms(family)
            support.blocks = _checked_blocks(support, support.norms) if can_run else None
        except Exception as error:
            support.norm_obstacle = _why(error, "model")
        if family.has_attention and can_run:
            try:
                with _patched(support.layer_patches()):
                    support.attention_takes_masks = _attention_takes_masks(family)
            except Exception:
                support.attention_takes_masks = False
    return support


def support_for(family: Family) -> Support:
    members = [each for name, each in vars(family.module).items() if name.startswith((family.prefix, "apply_"))]
    classes: list[Any] = [each for each in members if inspect.isclass(each) and "forward" in vars(each)]
    code = *(each.forward for each in classes), *(each for each in members if not inspect.isclass(each))
    return _checked(family, originals_of(family), code)
