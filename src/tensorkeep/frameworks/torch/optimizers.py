"""torch optimizers, whose state follows its parameters by name when the model is in the same state."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ...errors import some
from ...tensor import Tensor
from ...tree import OPTIMIZER, Tagged, Tree, spell, untagged
from .. import matching
from ..adapter import Later, Stateful, below
from ..capture import Capture
from ..plan import Plan, describe
from ..python.stateful import STATE_DICT
from . import sharded
from .memory import TO_NUMPY
from .modules import parameter_names

KIND = OPTIMIZER
# The entries that have their parameter's shape in torch's optimizers and most others.
PARAMETER_SHAPED = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum"}


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _names(optimizer: Optimizer, met: list[tuple[str, Any]]) -> list[str] | None:
    known = parameter_names(met)
    names = [known.get(id(parameter), "") for parameter in parameters_of(optimizer)]
    return names if all(names) else None


def _keeps_own_layout(optimizer: Optimizer) -> bool:
    """Wrappers, such as those of Lightning and Accelerate, define what their state looks like."""
    return type(optimizer).state_dict is not Optimizer.state_dict or "state" not in vars(optimizer)


class Optimizers(Stateful):
    def capture(self, value: Optimizer, name: str, walk: Capture) -> Tree:
        if _keeps_own_layout(value):
            return STATE_DICT.capture(value, name, walk)
        walk.met.append((name, value))
        node = Tagged(KIND, walk.node(value.state_dict(), name))
        walk.finally_.append(lambda: setattr(node, "info", _names(value, walk.met)))
        return node

    def plan(self, target: Optimizer, stored: Tree, name: str, plan: Plan) -> Later | None:
        if plan.fresh and not plan.loose:  # a copy lacks whatever else the class keeps, such as LBFGS's `_params`
            twin = vars(plan.twin(target))
            twin |= {
                key: plan.twin(part) for key, part in vars(target).items() if key not in twin and not callable(part)
            }
        return super().plan(target, stored, name, plan)

    def fill(self, target: Optimizer, stored: Tree, name: str, plan: Plan) -> None:
        if _keeps_own_layout(target):
            STATE_DICT.fill(target, stored, name, plan)
        else:  # after the modules, which give the parameters their names and, on the meta device, their memory
            plan.finally_.append(lambda: _fill(target, stored, name, plan))


def _order(ours: list[str] | None, theirs: list[str] | None, part: bool) -> list[int] | str | None:
    """Each parameter's position in the stored optimizer, or why there is none. None means the same order.

    With `part`, other ranks may train the rest of the stored parameters.
    """
    if not ours or not theirs:
        return None
    if part and set(ours) < set(theirs):
        return [*map({name: index for index, name in enumerate(theirs)}.__getitem__, ours)]
    if set(ours) != set(theirs):  # the model may lie elsewhere in the tree
        ours, theirs = ([name.rpartition("/")[2] for name in names] for names in (ours, theirs))
    positions = {name: index for index, name in enumerate(theirs)}
    if len(positions) < len(theirs) or positions.keys().isdisjoint(ours):
        return None
    if positions.keys() != set(ours) and not (part and positions.keys() > set(ours)):
        return f"only one of the two optimizers trains {some(sorted(positions.keys() ^ set(ours)))}"
    return [positions[name] for name in ours]


def _pair_groups(
    optimizer: Optimizer, groups: list[Mapping[str, Tree]], order: list[int] | str | None
) -> list[tuple[Mapping[str, Tree], list[Any]]] | str:
    """For each of the optimizer's groups, the stored group and its parameters' stored keys; or the obstacle."""
    if isinstance(order, str):
        return order
    members = [(group, key) for group in groups for key in (matching.branch(group.get("params")) or {}).values()]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    stored_sizes = [len(matching.branch(group.get("params")) or ()) for group in groups]
    whole = not order or len(order) == len(members)
    if whole and ((sorted(sizes) != sorted(stored_sizes)) if order else (sizes != stored_sizes)):
        return f"the checkpoint's groups have {stored_sizes} parameters, the optimizer's {sizes}"
    todo = iter([members[index] for index in order] if order else members)
    paired = []
    for number, size in enumerate(sizes):
        mine = [next(todo) for _ in range(size)]
        group = mine[0][0] if mine else groups[min(number, len(groups) - 1)]
        if any(other is not group for other, _ in mine):
            return "its parameters are grouped differently from the checkpoint's"
        # Switches come and go between versions of torch, but a missing number means another algorithm.
        if lacking := [k for k, v in optimizer.defaults.items() if k not in group and type(v) in (int, float, tuple)]:
            return f"the stored optimizer has no {some(lacking)}, so it is not a {type(optimizer).__name__}"
        paired.append((group, [key for _, key in mine]))
    return paired


def _fill(optimizer: Optimizer, stored: Tree, name: str, plan: Plan) -> None:
    parts, rest = matching.pair(("state", "param_groups"), matching.branch(stored) or {})
    states, groups = matching.branch(parts.get("state")), matching.branch(parts.get("param_groups"))
    if states is None or groups is None:
        plan.mismatch(name, "an optimizer needs 'state' and 'param_groups', and the checkpoint lacks one")
        return
    theirs = stored.info if type(stored) is Tagged and stored.kind == KIND else None
    order = _order(_names(optimizer, plan.met) if theirs else None, theirs, plan.among_ranks)
    paired = _pair_groups(optimizer, [matching.branch(group) or {} for group in groups.values()], order)
    if isinstance(paired, str):
        plan.mismatch(name, paired)
        return

    prefix, parameters = below(name), parameters_of(optimizer)
    keys = [key for _, members in paired for key in members]
    found, spare = matching.pair(keys, states)
    entries = {index: matching.branch(found[key]) or {} for index, key in enumerate(keys) if key in found}
    # An optimizer is restored whole or not at all, so nothing is planned until all of it is known to fit.
    for index, entry in entries.items():
        if torch.nn.parameter.is_lazy(parameters[index]):  # its module has yet to give it a shape
            continue
        shape = tuple(parameters[index].shape)
        for key, node in entry.items():
            if key in PARAMETER_SHAPED and isinstance(node, Tensor) and node.shape != shape:
                reason = f"the checkpoint has {describe(node)}, but its parameter has the shape {list(shape)}"
                plan.mismatch(f"{prefix}state/{keys[index]}/{key}", reason)
                return

    state = {
        index: {
            key: _entry(optimizer, parameters[index], key, node, f"{prefix}state/{keys[index]}/{spell(key)}", plan)
            for key, node in entry.items()
        }
        for index, entry in entries.items()
    }
    settings = [
        plan.build({key: node for key, node in group.items() if key != "param_names"}, f"{prefix}param_groups/{n}")
        for n, (group, _) in enumerate(paired)
    ]
    # Some optimizers keep state that belongs to no parameter, and hooks may add their own.
    shared = plan.builder.build({key: node for key, node in spare.items() if not spell(key).isdecimal()}, "torch")
    if order and len(order) < len(theirs or ()):
        plan.unexpected({key: node for key, node in spare.items() if spell(key).isdecimal()}, f"{prefix}state/")
    others = plan.builder.build(dict(rest), "torch")
    plan.actions.append((name, lambda: _load(optimizer, state, settings, shared(), others())))


def _entry(optimizer: Optimizer, parameter: torch.Tensor, key: Any, node: Tree, name: str, plan: Plan) -> Later:
    current, source = optimizer.state.get(parameter, {}).get(key), untagged(node)
    in_place = isinstance(current, torch.Tensor) and isinstance(source, Tensor) and not current.is_meta
    if in_place and (tuple(current.shape), TO_NUMPY.get(current.dtype)) == (source.shape, source.dtype):
        return plan.visit(current, node, name) or (lambda: current)
    # A step count is a plain tensor, whatever its parameter is.
    if isinstance(source, Tensor) and (source.shape or key in PARAMETER_SHAPED) and sharded.is_dtensor(type(parameter)):
        plan.report.restored.append(name)
        return sharded.state_like(parameter, source, name, plan)
    # `load_state_dict` moves the step count to the device if the optimizer wants it there.
    return plan.build(node, name, "torch", "cpu" if key == "step" or parameter.is_meta else str(parameter.device))


def _load(
    optimizer: Optimizer, laters: dict[int, dict[Any, Later]], settings: list[Later], shared: Any, others: Any
) -> None:
    state = {index: {key: later() for key, later in entry.items()} for index, entry in laters.items()}
    parameters = parameters_of(optimizer)
    numbers = iter(range(len(parameters)))
    groups = [
        later() | {"params": [next(numbers) for _ in group["params"]]}
        for later, group in zip(settings, optimizer.param_groups)
    ]
    own = [
        (parameters[index], key, value)
        for index, entry in state.items()
        for key, value in entry.items()
        if key != "step" and not _may_be_cast(optimizer, parameters[index], value)
    ]
    # A learning rate may be a tensor, which a scheduler or a captured graph refers to.
    held = [{k: v for k, v in group.items() if isinstance(v, torch.Tensor)} for group in optimizer.param_groups]
    optimizer.load_state_dict({"state": state | shared, "param_groups": groups, **others})
    for parameter, key, value in own:
        optimizer.state[parameter][key] = value
    for group, tensors in zip(optimizer.param_groups, held):
        for key, tensor in tensors.items():
            if isinstance(new := group.get(key), torch.Tensor) and (new.shape, new.dtype) == (
                tensor.shape,
                tensor.dtype,
            ):
                group[key] = tensor
                tensor.detach().copy_(new)


def _may_be_cast(optimizer: Optimizer, parameter: torch.Tensor, value: Any) -> bool:
    """torch casts all state to its parameter's dtype, which would round float32 moments of bfloat16 weights.

    That is let stand where it loses nothing and torch's own optimizers need it.
    """
    if not isinstance(value, torch.Tensor):
        return not isinstance(value, Collection)
    widens = value.is_floating_point() and value.itemsize < parameter.itemsize
    return value.dtype == parameter.dtype or (widens and type(optimizer).__module__.startswith("torch.optim"))
