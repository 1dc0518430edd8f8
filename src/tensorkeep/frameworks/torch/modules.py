"""`nn.Module`s: filled in place, with `load_state_dict` called only where the module has a say."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module

from ...errors import CheckpointWarning, UsageError, some
from ...tensor import Tensor
from ...tree import Tagged, Tree, spell
from .. import matching
from ..adapter import Later, Stateful, below
from ..capture import Capture
from ..plan import Plan
from .memory import FROM_NUMPY
from .tensors import ARRAYS, is_dense, materialize, origin

_WRAPPER_CLASSES = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
}
# These loaders only fill in for very old files.
_HARMLESS_LOADERS = (
    Module._load_from_state_dict,
    torch.nn.BatchNorm1d._load_from_state_dict,
    torch.nn.InstanceNorm1d._load_from_state_dict,
)
_EXTRA_STATE = "_extra_state"


def _wrapped_attribute(module: Module) -> str | None:
    for cls in type(module).__mro__:
        if cls.__name__ in _WRAPPER_CLASSES and cls.__module__.startswith("torch."):
            return _WRAPPER_CLASSES[cls.__name__]
    return None


def _unwrap(module: Module) -> Module:
    while attribute := _wrapped_attribute(module):
        module = module._modules[attribute]
    return module


def _bare_key(module: Module, key: str) -> str:
    """A key without the wrappers on its way. A real child that is named `module` stays."""
    kept, current = [], module
    for part in key.split("."):
        if current is None or part != _wrapped_attribute(current):
            kept.append(part)
        current = None if current is None else current._modules.get(part)
    return ".".join(kept)


def _bare_keys(module: Module, keys: Mapping[str, Any]) -> dict[str, str]:
    """Each key by its spelling without wrappers."""
    return {_bare_key(module, key) if "module" in key or "_orig_mod" in key else key: key for key in keys}


def _state_of(module: Module) -> Any:
    # The parameters themselves show ties and `requires_grad`, and detaching each takes time.
    return module.state_dict(keep_vars=True) if type(module).state_dict is Module.state_dict else module.state_dict()


def parameter_names(met: list[tuple[str, Any]]) -> dict[int, str]:
    """The full name of each parameter of the modules in a state, by its id."""
    names: dict[int, str] = {}
    for name, module in met:
        if isinstance(module, Module):
            parameters = dict(module.named_parameters())
            for bare, key in _bare_keys(module, parameters).items():
                names.setdefault(id(parameters[key]), below(name) + bare)
    return names


def _walk(module: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    todo = [(prefix, module)]
    while todo:
        prefix, module = todo.pop()
        yield prefix, module
        todo += [(f"{prefix}{name}.", child) for name, child in module._modules.items() if child is not None]


def _any_but_fsdp(hooks: Mapping[int, Any]) -> bool:
    """FSDP2's hooks only put its shards in place, as `state_dict` has by now and the first forward pass will."""
    return bool(hooks) and not all(
        "._fsdp_param" in (getattr(getattr(hook, "hook", hook), "__module__", None) or "") for hook in hooks.values()
    )


def _customs(root: Module) -> tuple[tuple[str, ...], bool]:
    """The prefixes of the modules that may rewrite what they are given, and whether any has a say at all."""
    rewriting = [""] if type(root).load_state_dict is not Module.load_state_dict else []
    has_say = False
    for prefix, module in _walk(root):
        cls = type(module)
        if _any_but_fsdp(module._load_state_dict_pre_hooks) or cls._load_from_state_dict not in _HARMLESS_LOADERS:
            rewriting.append(prefix)
        elif (
            _any_but_fsdp(module._load_state_dict_post_hooks)
            or module._state_dict_hooks
            or cls.state_dict is not Module.state_dict
            or cls._save_to_state_dict is not Module._save_to_state_dict
        ):
            has_say = True
    return tuple(rewriting), has_say or bool(rewriting)


def _on_meta(value: torch.Tensor) -> torch.Tensor:
    twin = torch.empty_like(value, device="meta")
    return torch.nn.Parameter(twin, value.requires_grad) if isinstance(value, torch.nn.Parameter) else twin


def _rehearse(module: Module, given: Mapping[str, Tree], versions: Any) -> tuple[list[str], list[str]] | None:
    """Ask the hooks of a twin without values which keys they find missing and unexpected. None if they fail."""
    shapes = _with_versions({}, versions)
    try:
        for key, node in given.items():
            is_tensor = isinstance(node, Tensor)
            shapes[key] = torch.empty(node.shape, dtype=FROM_NUMPY[node.dtype], device="meta") if is_tensor else node
        values = (*module.parameters(), *module.buffers())
        twin = copy.deepcopy(module, {id(value): _on_meta(value) for value in values})
        for _, part in _walk(twin):
            part.set_extra_state = lambda state: None
        with warnings.catch_warnings(action="ignore"):
            missing, unexpected = twin.load_state_dict(shapes, strict=False)
    except Exception:
        return None
    return missing, unexpected


def _with_versions(state: Mapping[str, Any], versions: Any) -> Any:
    result: Any = OrderedDict(state)
    if versions is not None:
        result._metadata = copy.deepcopy(versions)
    return result


class Modules(Stateful):
    piecemeal = True

    def capture(self, value: Module, name: str, walk: Capture) -> Tree:
        module = _unwrap(value)
        walk.met.append((name, module))
        state = _state_of(module)
        items = {bare: state[key] for bare, key in _bare_keys(module, state).items()}
        children = walk.children(items, name)
        for key, node in children.items():
            if isinstance(node, Tensor) and ((was := node.origin).parameter or was.requires_grad):
                node.origin = origin(was.device, frozen=not items[key].requires_grad)
        versions = getattr(state, "_metadata", {})
        bare_versions = {bare: versions[key] for bare, key in _bare_keys(module, versions).items()}
        return Tagged("OrderedDict", children, walk.plain(bare_versions, name))

    def plan(self, target: Module, stored: Tree, name: str, plan: Plan) -> Later | None:
        if plan.fresh and not plan.loose and any(isinstance(part, torch.jit.ScriptModule) for _, part in _walk(target)):
            # A copy's parameters stay attached to the original's, so it would not train.
            raise UsageError("A TorchScript module in `like` cannot be copied. Use restore to fill it in place.")
        return super().plan(target, stored, name, plan)

    def fill(self, target: Module, stored: Tree, name: str, plan: Plan) -> None:
        module, branch = _unwrap(target), matching.branch(stored)
        if branch is None:
            plan.unlike(name, stored, target)
            return
        plan.met.append((name, module))
        state, prefix = _state_of(module), below(name)
        keys = _bare_keys(module, state)
        found, spare = matching.pair(keys, branch)
        rewriting, has_say = _customs(module)
        versions = getattr(state, "_metadata", None)
        if type(stored) is Tagged and stored.kind == "OrderedDict" and stored.info and versions is not None:
            versions = versions | {
                k: stored.info[b] for b, k in _bare_keys(module, versions).items() if b in stored.info
            }

        verdict = None
        if has_say and (spare or len(found) < len(keys) or any(_differ(state[keys[k]], n) for k, n in found.items())):
            offered = {keys[bare]: node for bare, node in found.items()} | {spell(k): n for k, n in spare.items()}
            verdict = _rehearse(module, offered, versions)

        given: dict[str, Later] = {}
        for bare, key in keys.items():
            value, full = state[key], prefix + bare
            if bare not in found:
                if verdict is None or key in verdict[0]:
                    plan.absent(value, full)
                elif isinstance(value, torch.Tensor) and value.is_meta:
                    _make_room(value, full, plan)
            elif not isinstance(value, torch.Tensor) or key.endswith(_EXTRA_STATE):
                given[key] = plan.build(found[bare], full)
            elif key.startswith(rewriting) and is_dense(value):
                # A hook gets tensors of its own: it may read the module, or move values between keys.
                view, identity, _ = ARRAYS.view(value, full)
                if (verdict and _differ(value, found[bare])) or plan.fitting(found[bare], view, full) is not None:
                    plan.claim(identity, full, view)
                    given[key] = plan.build(found[bare], full, "torch", "cpu")
                    if value.is_meta:
                        _make_room(value, full, plan)
            elif later := plan.visit(value, found[bare], full):
                given[key] = later
            elif has_say and full not in plan.report.mismatched:
                given[key] = lambda value=value: value.detach()  # type: ignore[misc]
        if verdict is not None:
            used = {spell(key): node for key, node in spare.items() if spell(key) not in verdict[1]}
            given |= {key: plan.build(node, prefix + key, "torch", "cpu") for key, node in used.items()}
            spare = {key: node for key, node in spare.items() if spell(key) not in used}
        plan.unexpected(spare, prefix)
        if given:
            plan.actions.append((name, lambda: _load(module, given, versions)))
        if any(getattr(value, "is_meta", False) for value in list(state.values())[:1]):
            plan.actions.append((name, lambda: _warn_of_meta(module, name)))


def _differ(value: Any, node: Tree) -> bool:
    return (
        isinstance(value, torch.Tensor) and isinstance(node, Tensor) and is_dense(value) and node.shape != value.shape
    )


def _make_room(value: torch.Tensor, name: str, plan: Plan) -> None:
    """Give a meta tensor memory, for `load_state_dict` to copy into."""
    plan.actions.insert(0, (name, lambda: materialize(value, lambda: torch.empty_like(value, device="cpu"))))


def _load(module: Module, given: dict[str, Later], versions: Any) -> None:
    state = _with_versions({key: later() for key, later in given.items()}, versions)
    takes_strict = len(inspect.signature(module.load_state_dict).parameters) > 1  # an override may not
    module.load_state_dict(state, **({"strict": False} if takes_strict else {}))


def _warn_of_meta(module: Module, name: str) -> None:
    left = [key for key, value in (*module.named_parameters(), *module.named_buffers()) if value.is_meta]
    if left:
        warnings.warn(
            f"{some(below(name) + key for key in left)} stayed on the meta device, because the checkpoint has no "
            "values for them. Initialize them before using the model.",
            CheckpointWarning,
            stacklevel=2,
        )
