"""Reading a checkpoint into new objects or into existing ones."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from .. import transfer
from ..checkpoint import Checkpoint
from ..errors import CheckpointError, MismatchError, UnsupportedError, UsageError, parsing
from ..frameworks import Plan, RestoreReport
from ..frameworks.adapter import Later
from ..frameworks.building import Builder
from ..frameworks.dtype_hints import DtypesOf
from ..lazy import Sharded
from ..stores import memory
from ..transfer.buffers import collector_paused
from ..tree import MAX_DEPTH
from ..tree.naming import Naming
from ..tree.ranks import vary
from . import advice, ranks
from .opening import Readable, open, retrying


def load(
    path: Readable,
    *,
    like: Any = None,
    framework: str | None = None,
    device: Any = None,
    group: Any = None,
    timeout: float | None = None,
    **options: Any,
) -> Any:
    """Return the stored tree, with writable arrays that are independent of the file.

    Arrays come back as the kind that was saved, unless `framework` names another, and on the CPU, unless
    `device` names another or is "saved". `like` is a state whose classes, dtypes and shardings are built
    instead; it is left as it is, and what it does not ask for is not read.

    >>> save("run", {"w": np.ones(3), "step": 7})
    >>> load("run")["step"]
    7
    """
    return Reading(like, fresh=True, framework=framework, device=device).run(path, group, timeout, **options)


def loads(data: bytes | bytearray | memoryview, **options: Any) -> Any:
    """`load`, from the bytes of a single-file checkpoint."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise UsageError(f"loads takes bytes, not a {type(data).__name__}. For a path, use load.")
    return load(memory.scratch(data), **options)


def restore(
    path: Readable,
    state: Any,
    *,
    strict: bool = True,
    cast: bool = False,
    group: Any = None,
    timeout: float | None = None,
    **options: Any,
) -> RestoreReport:
    """Fill `state` in place. Names, shapes and dtypes are checked before anything is changed.

    With `strict=False`, what is missing, unexpected or misshapen is skipped and reported. A cast that can
    lose information needs `cast=True`. `group` and `timeout` are as for `save`.

    >>> restore("final", {"model": model, "optimizer": optimizer})
    """
    report: RestoreReport = Reading(state, strict=strict, cast=cast).run(path, group, timeout, **options)
    return report


@dataclass
class Reading:
    """A `load`, which is `fresh`, or a `restore`, in the stages between which ranks may have to agree."""

    state: Any
    fresh: bool = False
    strict: bool = True
    cast: bool = True
    framework: str | None = None
    device: Any = None
    #: The filters that the checkpoint was saved with. What they leave out is not missing.
    saved: Naming | None = None
    touched: bool = False

    def run(self, path: Readable, group: Any = None, timeout: float | None = None, **options: Any) -> Any:
        """Returns what was loaded, or the report of what was restored."""
        if self.state is not None:
            options.setdefault("dtypes", DtypesOf(self.state, options))

        def among_ranks(opener: Callable[[], Checkpoint]) -> Any:
            from ..distributed import restoring

            return restoring.read(self, opener, group, timeout)

        def read() -> Any:
            if ranks.may_be_collective(group):
                return among_ranks(lambda: open(path, **options))
            with open(path, **options) as checkpoint:
                if self.state is not None and vary(checkpoint.tree):
                    return among_ranks(lambda: checkpoint)
                self.prepare(checkpoint)
                self.check()
                return self.finish()

        with collector_paused():
            try:
                result = retrying(read)
                return result if self.fresh else self.plan.report
            except RecursionError:
                cause = f"the state or the checkpoint contains itself, or nests more than {MAX_DEPTH} levels deep"
                raise UnsupportedError(f"Cannot read {path}: {cause}. Break the cycle or flatten it.") from None
            except CheckpointError as error:
                if self.touched:
                    error.args = (f"{error} The state is now partly overwritten: restore another checkpoint first.",)
                raise
            finally:  # freed now, or the collector's first pass would go through all of it
                for name in ("plan", "_checkpoint", "_result"):
                    vars(self).pop(name, None)

    def prepare(self, checkpoint: Checkpoint, incomplete: Collection[int] = (), among_ranks: bool = False) -> None:
        self._checkpoint = checkpoint
        builder = Builder(self.framework, self.device, near=not self.fresh, owns_tree=not checkpoint.is_borrowed)
        plan = self.plan = Plan(builder, fresh=self.fresh, cast=self.cast)
        plan.incomplete, plan.among_ranks = incomplete, among_ranks
        if self.fresh and self.state is None:
            self._result: Later | None = plan.builder.build(checkpoint.tree)
        else:
            self._result = plan.prepare(self.state, checkpoint.tree)
        if self.fresh:
            plan.report.unexpected.clear()
        if self.saved:
            plan.report.missing[:] = filter(self.saved.keeps, plan.report.missing)

    def check(self) -> None:
        remedy = "Pass strict=False to restore the rest, or map names with rename=."
        _check(self._checkpoint, self.plan, self.strict, "Make `like` match what is stored." if self.fresh else remedy)
        if self.fresh:
            self.plan.builder.check_device()
        elif self._result is not None:
            raise UsageError(
                f"A {type(self.state).__name__} cannot be changed in place. "
                "Put it in a dict, or use `state = load(path, like=state)`."
            )

    def finish(self, together: bool = False) -> Any:
        threads, small = self._checkpoint.threads(together), self.plan.builder.small
        small |= transfer.read_small(small, together, threads)
        self.touched = self.touched or (bool(self.plan.written) and not self.fresh)
        fill = partial(transfer.fill, threads=threads)
        if together:  # what is not sharded is most likely a replica, which every rank reads
            fill(copy for copy in self.plan.copies if type(copy[1]) is Sharded)
            fill((copy for copy in self.plan.copies if type(copy[1]) is not Sharded), shared=True)
        else:
            fill(self.plan.copies)
        self.touched = not self.fresh
        self.plan.apply()
        with parsing(self._checkpoint.path, "a stored object", RuntimeError, AttributeError):
            return self._result() if self._result else self.state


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
    if (report.missing or report.mismatched) and not (plan.copies or plan.builder.small) and checkpoint.tensors:
        report.restored.clear()
    if skipped and (strict or not report.restored):
        raise MismatchError(advice.explain(checkpoint, report, remedy))
