"""Compare a trained network with the one that ``from_pretrained`` builds from its export."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_cfg.utils.plain_data import SCALAR_TYPES

# These are not part of the model. `vocab_size` goes stale in inner modules when embeddings are resized.
_IGNORED_ATTRIBUTES = frozenset(
    {
        "active_adapter",
        "attn_implementation",
        "gradient_checkpointing",
        "name_or_path",
        "training",
        "vocab_size",
    }
)
# The state of a PEFT layer that changes its output and is not a public scalar.
_ADAPTER_ATTRIBUTES = frozenset({"_disable_adapters", "merged_adapters", "scaling"})
# PEFT keeps the replaced copy of a module without using it, and stores only a prompt encoder's output.
_IGNORED_MODULES = frozenset({"original_module", "prompt_encoder"})
# Hooks that transformers and PEFT register for gradient checkpointing and for recording outputs.
_LIBRARY_HOOK_MODULES = ("transformers.", "peft.")


class ModelComparison(NamedTuple):
    #: Each difference that can change an output, as ``path: trained -> reopened``.
    differences: list[str]
    #: The tensors that have another dtype, and are equal after a cast to the trained one.
    cast_tensors: list[str]


@dataclass
class ModelState:
    """What determines a network's output. It refers to the tensors and does not copy them."""

    #: The class and the hook count of each module, by path.
    modules: dict[str, str]
    #: The public scalar attributes, by path.
    attributes: dict[str, Any]
    #: The parameters and all buffers, by path.
    tensors: dict[str, torch.Tensor]

    def compare(self, reopened: "ModelState") -> ModelComparison:
        """Compare this state, which is the trained one, with ``reopened``."""
        differences = [
            f"{path or 'the network'}: {self.modules.get(path, 'absent')} -> "
            f"{reopened.modules.get(path, 'absent')}"
            for path in {**self.modules, **reopened.modules}
            if self.modules.get(path) != reopened.modules.get(path)
        ]
        differences += [
            f"{path}: {value!r:.60} -> {reopened.attributes[path]!r:.60}"
            for path, value in self.attributes.items()
            if reopened.attributes.get(path, value) != value
        ]
        cast_tensors = []
        for path in {**self.tensors, **reopened.tensors}:
            old, new = self.tensors.get(path), reopened.tensors.get(path)
            if old is None or new is None or old.shape != new.shape:
                differences.append(f"{path}: {_describe_tensor(old)} -> {_describe_tensor(new)}")
            elif not _are_tensors_equal(old, new.to(old.dtype)):
                differences.append(
                    f"{path}: {_describe_tensor(old)} -> {_describe_tensor(new)} with other values"
                )
            elif old.dtype != new.dtype:
                cast_tensors.append(path)
        return ModelComparison(differences, cast_tensors)


def capture_model_state(network: nn.Module) -> ModelState:
    """Capture the module classes, forward hooks, scalar attributes and tensors of ``network``."""
    state = ModelState({}, {}, {})
    for path, module in network.named_modules(remove_duplicate=False):
        if not _IGNORED_MODULES.isdisjoint(path.split(".")):
            continue
        prefix = f"{path}." if path else ""
        state.modules[path] = _describe_module(module)
        tensors = chain(
            module.named_parameters(recurse=False, remove_duplicate=False),
            module.named_buffers(recurse=False, remove_duplicate=False),
        )
        state.tensors.update((prefix + name, tensor.detach()) for name, tensor in tensors)
        state.attributes.update(
            (prefix + name, value)
            for name, value in vars(module).items()
            if _is_compared_attribute(name, value) and not isinstance(module, nn.Dropout)
        )
    return state


def _is_compared_attribute(name: str, value: Any) -> bool:
    if name in _ADAPTER_ATTRIBUTES:
        return not isinstance(value, torch.Tensor)
    is_ignored = name.startswith("_") or name in _IGNORED_ATTRIBUTES or "dropout" in name
    return type(value) in SCALAR_TYPES and not is_ignored


def _describe_module(module: nn.Module) -> str:
    hooks = chain(module._forward_hooks.values(), module._forward_pre_hooks.values())
    hook_modules = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
    hook_count = sum(not name.startswith(_LIBRARY_HOOK_MODULES) for name in hook_modules)
    return type(module).__qualname__ + (f" with {hook_count} forward hook(s)" if hook_count else "")


def _describe_tensor(tensor: torch.Tensor | None) -> str:
    return "absent" if tensor is None else f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _are_tensors_equal(old: torch.Tensor, new: torch.Tensor) -> bool:
    return torch.equal(old, new) or torch.allclose(old, new, rtol=0, atol=0, equal_nan=True)
