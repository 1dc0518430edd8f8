"""Reading a checkpoint into new objects or into existing ones."""

from __future__ import annotations

from typing import Any

from .. import transfer
from ..checkpoint import Checkpoint
from ..errors import CheckpointError, MismatchError, UsageError, parsing
from ..frameworks import Plan, RestoreReport
from ..frameworks.building import Builder
from ..frameworks.dtype_hints import DtypesOf
from ..stores import memory
from ..transfer.buffers import collector_paused
from . import advice
from .opening import Readable, open, retrying


def load(path: Readable, *, like: Any = None, framework: str | None = None, device: Any = None, **options: Any) -> Any:
    """Return the stored tree, with writable arrays that are independent of the file.

    Arrays come back as the kind that was saved, unless `framework` names another, and on the CPU, unless
    `device` names another or is "saved". `like` is a state whose classes, dtypes and shardings are built
    instead; it is left as it is, and what it does not ask for is not read.

    >>> save("run", {"w": np.ones(3), "step": 7})
    >>> load("run")["step"]
    7
    """
    if like is not None:
        options.setdefault("dtypes", DtypesOf(like, options))

    def read() -> Any:
        with collector_paused(), open(path, **options) as checkpoint:
            plan = Plan(Builder(framework, device), fresh=True, cast=True)
            if like is None:
                result = plan.builder.build(checkpoint.tree)
            else:
                result = plan.prepare(like, checkpoint.tree) or (lambda: like)
                plan.report.unexpected.clear()
                _check(checkpoint, plan, strict=True, remedy="Make `like` match what is stored.")
            plan.builder.check_device()
            transfer.fill(plan.copies)
            plan.apply()
            with parsing(checkpoint.path, "a stored object", RuntimeError, AttributeError):
                return result()

    return retrying(read)


def loads(data: bytes | bytearray | memoryview, **options: Any) -> Any:
    """`load`, from the bytes of a single-file checkpoint."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise UsageError(f"loads takes bytes, not a {type(data).__name__}. For a path, use load.")
    return load(memory.scratch(data), **options)


def restore(path: Readable, state: Any, *, strict: bool = True, cast: bool = False, **options: Any) -> RestoreReport:
    """Fill `state` in place. Names, shapes and dtypes are checked before anything is changed.

    With `strict=False`, what is missing, unexpected or misshapen is skipped and reported. A cast that can
    lose information needs `cast=True`.

    >>> restore("final", {"model": model, "optimizer": optimizer})
    """
    options.setdefault("dtypes", DtypesOf(state, options))
    touched = False

    def read() -> RestoreReport:
        nonlocal touched
        with collector_paused(), open(path, **options) as checkpoint:
            plan = Plan(Builder(), cast=cast)
            replacement = plan.prepare(state, checkpoint.tree)
            _check(checkpoint, plan, strict, "Pass strict=False to restore the rest, or map names with rename=.")
            if replacement is not None:
                raise UsageError(
                    f"A {type(state).__name__} cannot be changed in place. "
                    "Put it in a dict, or use `state = load(path, like=state)`."
                )
            touched = bool(plan.written)
            transfer.fill(plan.copies)
            touched = True
            plan.apply()
            return plan.report

    try:
        return retrying(read)
    except CheckpointError as error:
        if touched:
            error.args = (f"{error} The state is now partly overwritten: restore another checkpoint before using it.",)
        raise


def _check(checkpoint: Checkpoint, plan: Plan, strict: bool, remedy: str) -> None:
    report = plan.report
    for first, a, second, b in plan.must_agree:
        if not transfer.equal(a, b):
            raise MismatchError(
                f"{checkpoint.path}: {first!r} and {second!r} are tied in the state but differ in the checkpoint. "
                "Untie them, or exclude one. Nothing was changed."
            )
    skipped = report.missing or report.unexpected or report.mismatched
    # A step count that happens to match does not make up for weights that do not.
    if skipped and not plan.copies and (report.missing or report.mismatched) and checkpoint.tensors:
        report.restored.clear()
    if skipped and (strict or not report.restored):
        raise MismatchError(advice.explain(checkpoint, report, remedy))
