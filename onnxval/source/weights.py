"""Whether some nodes hold a module's weights: as they are, transposed, or folded with a normalisation."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import torch
from torch import nn

from onnxval.numerics.difference import is_float, measure

Weights = Mapping[str, torch.Tensor]
_PROBED = 16


def is_normalisation(module: nn.Module) -> bool:
    """BatchNorm and the frozen kinds, which exporters fold into the convolution before them."""
    return "running_var" in dict(_own_weights(module))


def holds_values(holders: Iterable[torch.Tensor], tensor: torch.Tensor) -> bool:
    """Whether some of its values, evenly spaced, all occur in the holders: in any order, and however it was split."""
    wanted = tensor.detach().reshape(-1)[:: max(tensor.numel() // _PROBED, 1)]
    found = torch.zeros(len(wanted), dtype=torch.bool, device=wanted.device)
    for holder in filter(is_float, holders):
        found |= torch.isin(wanted.to(holder).double(), holder.detach().double()).to(found.device)
    return bool(found.all())


class StoredWeights:
    """The constants that some nodes read, by their names in the file.

    The weights whose `id` is in `transformed` are looked for only by name.
    """

    def __init__(self, constants: Weights, tolerance: float, transformed: Container[int]):
        self._transformed = transformed
        self._constants = {name: each for name, each in constants.items() if is_float(each) and each.numel()}
        self._tolerance = tolerance

    def first_changed(self, modules: Sequence[tuple[str, nn.Module]]) -> tuple[str, str] | None:
        """The first of these modules, which run one after another, whose weights the file has otherwise; and how."""
        own = [tensor for _, module in modules for _, tensor in _own_weights(module)]
        for at, (name, module) in enumerate(modules):
            following = modules[at + 1] if at + 1 < len(modules) else None
            weight = getattr(module, "weight", None)
            if (
                following
                and is_normalisation(following[1])
                and isinstance(weight, torch.Tensor)
                and self._is_used_as_stored(module, weight)
                and not self._has(weight)
            ):
                return self._changed_in_pair(name, module, *following)
            if is_normalisation(module) and all(map(self._has, _affine(module))):
                continue
            if isinstance(module, nn.RNNBase):
                matrices = ((key, each) for key, each in _own_weights(module) if each.ndim == 2)
                lacking = (key for key, each in matrices if not holds_values(self._constants.values(), each))
                if self._constants and (key := next(lacking, None)):
                    return name, f"the file does not hold the values of {name}.{key}"
                continue
            for key, tensor in _own_weights(module):
                if text := self._describe(f"{name}.{key}".lstrip("."), tensor, module, own):
                    return name, text
        return None

    def has_weights_of(self, module: nn.Module) -> bool:
        weight = getattr(module, "weight", None)
        is_telling = isinstance(weight, torch.Tensor) and weight.ndim > 1
        return is_telling and (self._has(weight) or self._has_rescaled(weight))  # type: ignore[arg-type]

    def _is_used_as_stored(self, module: nn.Module, weight: torch.Tensor) -> bool:
        """`weight_norm` and its like leave a weight that is no parameter."""
        return id(weight) not in self._transformed and any(weight is each for _, each in _own_weights(module))

    def _changed_in_pair(self, name: str, module: nn.Module, norm_name: str, norm: nn.Module) -> tuple[str, str] | None:
        (scale, shift), weight, bias = _affine(norm), module.get_parameter("weight"), getattr(module, "bias", None)
        axis = int(getattr(module, "transposed", False))
        if len(scale) != weight.shape[axis]:
            return None
        folded = weight.detach() * scale.reshape(-1, *[1] * (weight.ndim - 1 - axis))
        has_shift = self._has(shift if bias is None else shift + bias.detach() * scale)
        if (self._has(folded) and has_shift) or not any(self._gaps(folded)):
            return None
        blamed = norm_name if self._has_rescaled(weight) and not has_shift else name
        return blamed, f"the file's are not those of {name} folded with {norm_name}"

    def _describe(self, name: str, tensor: torch.Tensor, module: nn.Module, own: list[torch.Tensor]) -> str | None:
        gaps = dict(self._gaps(tensor))
        if not gaps or min(gaps.values()) <= self._tolerance:
            return None
        nearest = next((each for each in gaps if each.endswith(name)), None)
        if nearest is None:
            # A constant that is another of the weights is no counterpart, and an exporter may rearrange one.
            gaps = {each: gap for each, gap in gaps.items() if not holds_values(own, self._constants[each])}
            if not gaps or id(tensor) in self._transformed or holds_values(self._constants.values(), tensor):
                return None
        if nearest is None and is_normalisation(module):
            return f"the file's scale and shift are not those of {name.rpartition('.')[0]}"
        nearest = nearest or min(gaps, key=gaps.__getitem__)
        return f"{name} differs from the file's{f' {nearest}' * (nearest != name)} by {gaps[nearest]:.2g} (relative)"

    def _gaps(self, tensor: torch.Tensor) -> Iterator[tuple[str, float]]:
        own = tensor.detach().squeeze()
        for name, stored in self._constants.items():
            forms = [each for each in (own, own.t() if own.ndim == 2 else own) if each.shape == stored.squeeze().shape]
            if forms:
                yield name, min(measure("", each.to(stored.device), stored.squeeze()).size for each in forms)

    def _has(self, tensor: torch.Tensor) -> bool:
        """An exporter drops a bias of zeros."""
        return not tensor.any() or any(gap <= self._tolerance for _, gap in self._gaps(tensor))

    def _has_rescaled(self, weight: torch.Tensor) -> bool:
        """Whether the file has it with each output channel on a scale of its own."""
        own = weight.detach().double().flatten(1)
        for stored in (each for each in self._constants.values() if each.shape == weight.shape):
            rows = stored.double().flatten(1).to(own.device)
            scales = ((rows * own).sum(1) / own.square().sum(1)).nan_to_num(0)
            if own.shape[1] > 1 and measure("", rows, own * scales[:, None]).size <= self._tolerance:
                return True
        return False


def _own_weights(module: nn.Module) -> Iterable[tuple[str, torch.Tensor]]:
    state = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return [(name, tensor) for name, tensor in state if tensor.is_floating_point()]


def _affine(norm: nn.Module) -> tuple[torch.Tensor, torch.Tensor]:
    """What it multiplies by and adds in eval mode."""
    state = {name: tensor.detach() for name, tensor in _own_weights(norm)}
    scale = state.get("weight", 1.0) * (state["running_var"] + getattr(norm, "eps", 1e-5)).rsqrt()
    return scale, state.get("bias", 0.0) - state.get("running_mean", 0.0) * scale
