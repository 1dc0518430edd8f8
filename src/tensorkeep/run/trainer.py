"""`Run`, the trainer's side of a run."""

from __future__ import annotations

import datetime
import operator
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from .. import formats
from ..api import ranks
from ..api.background import Snapshot
from ..api.loading import Reading
from ..api.opening import StrPath
from ..api.saving import Destination, SaveInfo
from ..errors import CheckpointWarning, UsageError
from ..frameworks import Capture, random_state
from ..frameworks.adapter import fills_in_place
from ..stores import locate
from ..transfer import background
from ..transfer.buffers import collector_paused
from ..tree.naming import Naming
from . import history, intervals, resuming, staleness
from .folder import DEFAULT_NAME, Folder
from .history import Step
from .intervals import Interval
from .keeper import Keeper
from .metrics import hold, numbers
from .retention import Policy
from .signals import Preemption

if TYPE_CHECKING:
    from ..distributed.agreement import Agreement
    from ..distributed.keeper import SharedKeeper
    from ..distributed.team import Team

_STALE = (
    "The arrays that are being saved to {} are those that the loop began with. "
    "Rebind the entries of the dict given to `steps`, as in state['params'] = ..., and not the dict itself."
)


class Run:
    """A folder of checkpoints, each numbered by the count of steps completed.

    >>> with Run("runs/gpt", every=500, keep_last=3, keep_best=("loss", "min")) as run:
    ...     for step in run.steps(10_000, state):
    ...         run.log(loss=train_step())

    `every` and `keep_every` are steps or durations. With no `keep_` option nothing is deleted. `overlap` copies
    parameters and optimizer state during the next forward and backward pass. `format`, `name` and the other
    options say how steps are written, as for `save`.

    Among several ranks, `group` must say who shares the run: a process group, True for all, or False for this
    rank alone. All who do must make the same calls, with the same steps.
    """

    def __init__(
        self,
        path: StrPath,
        every: Interval | None = None,
        *,
        keep_last: int | None = None,
        keep_best: Sequence[Any] | None = None,
        keep_every: Interval | None = None,
        overlap: bool = False,
        compress: bool = False,
        format: str | None = None,
        name: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        group: Any = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        self.place = locate(path)
        self._every = intervals.parse(every, "every")
        self._policy = Policy(keep_last, keep_best, keep_every)
        self._overlap, self._compress, self._metadata, self._options = overlap, compress, metadata, options
        self._folder = _folder(Folder.find(self.place) or self.place, name, format)
        # Here, so that a wrong option shows now, not after the first hour.
        self._team = _team(self._destination(0), group, timeout)
        self._keeper: Keeper | SharedKeeper | None = None
        self._agreement: Agreement | None = None
        self._entered = False
        self._preemption: Preemption | None = None
        self._logged: dict[str, Any] = {}
        self._pending: list[tuple[int, background.Pending[SaveInfo]]] = []
        self._resumed: tuple[Any, int] | None = None
        self._saved_at = time.monotonic()

    def steps(self, total: int, state: Any) -> Iterator[int]:
        """Resume `state`, then count the remaining steps, saving when due and after the last.

        After a `break` or an exception nothing more is saved, since the step may be half done. SIGTERM and
        SIGUSR1 let the step finish, save it, and then end the process.
        """
        total = _step_number(total, "steps(total, state)")
        if not fills_in_place(state):
            raise UsageError(
                f"A {type(state).__name__} cannot be changed in place, so the run would never see it change. "
                "Put it in a dict, and rebind that entry in the loop."
            )
        # Resumed here and not at the first step, so that `zip(run.steps(...), loader)` sees the restored loader.
        start = self._resumed[1] if self._resumed and self._resumed[0] is state else self.resume(state)
        self._resumed = None
        return self._loop(start, total, state)

    def _loop(self, start: int, total: int, state: Any) -> Iterator[int]:
        self._end_steps(self._preemption)  # of a loop that was left and is still referred to
        preemption = self._preemption = Preemption()
        if self._agreement:
            self._agreement.signal = lambda: preemption.received
        try:
            is_stale = staleness.watch(state)
            for step in range(start, total):
                self._logged = {}
                yield step
                due = self.due(step + 1)
                stopping = self._agreement.stop if self._agreement else preemption.received
                preemption.received = preemption.received or stopping
                if (due or stopping or step + 1 == total) and step + 1 > self._newest():
                    if is_stale and is_stale(state):
                        warnings.warn(_STALE.format(self.place), CheckpointWarning, stacklevel=2)
                    is_stale = None
                    self.save(step + 1, state)
                if stopping:
                    break
            self.wait()
            self._resumed = (state, max(start, total))  # a later loop goes on from the live state
        except GeneratorExit:
            # Nothing raised here would get out, so a signal is left to the end of the `with`, if there is one.
            preemption.stop_catching()
            if not self._entered:
                self._end_steps(preemption, can_raise=False)
            raise
        except BaseException as error:
            self._end_steps(preemption, error)
            raise
        self._end_steps(preemption)

    def _end_steps(
        self, preemption: Preemption | None, error: BaseException | None = None, can_raise: bool = True
    ) -> None:
        if preemption is None or preemption is not self._preemption:
            return
        self._preemption = None
        preemption.stop_catching()
        if preemption.received:
            self.close()
            preemption.exit(preemption.received, error, can_raise)
        if not self._entered and not self._pending:
            self.close()

    def log(self, **metrics: Any) -> None:
        """Note numbers for the current step. A tensor is read only if the step is saved."""
        self._collect()
        self._logged.update({name: hold(name, value) for name, value in metrics.items()})

    def resume(self, state: Any, step: int | None = None, **options: Any) -> int:
        """Restore the newest step that verifies, and the random generators. Returns its number, or 0 in a new run.

        With `step`, go back to that one; the later steps are moved to `set-aside`. `options` are `restore`'s.
        """
        self.wait()
        keeper = self._own()
        if self._team:
            options |= {"group": getattr(keeper, "team", None)}
        elif ranks.may_be_collective(None):
            options |= {"group": False}
        # What the run leaves out of its steps is not missing from them.
        saved = Naming(self._options.get("include"), self._options.get("exclude"))
        reading = Reading(state, strict=options.pop("strict", True), cast=options.pop("cast", False), saved=saved)
        found = resuming.resume(keeper, reading, step, options)
        if self._agreement:
            self._agreement.restart(found, resumed=True)
        self._resumed, self._saved_at = (state, found), time.monotonic()
        return found

    def due(self, step: int) -> bool:
        """Whether `every` calls for a save now that `step` steps are complete."""
        self._collect()
        every = self._every
        due = isinstance(every, datetime.timedelta) and time.monotonic() - self._saved_at >= every.total_seconds()
        if self._team and self._own() and self._agreement:  # clocks and signals differ between ranks
            due = self._agreement.due(step, due)
        due = due or (isinstance(every, int) and step > 0 and step % every == 0)
        if not due and self._preemption is None:  # outside `steps`, this is the only sign that a step is over
            self._logged = {}
        return due

    def save(self, step: int, state: Any, metrics: Mapping[str, Any] | None = None) -> Future[SaveInfo]:
        """Capture `state` as checkpoint number `step`, and write it in the background."""
        self._collect()
        keeper, step = self._own(), _step_number(step, "save(step, state)")
        if step <= self._newest():
            raise UsageError(
                f"{self.place} already has step {self._newest()}, so step {step} cannot be saved. "
                "Call resume(state) first, or resume(state, step=N) to go back."
            )
        destination, now = self._destination(step), datetime.datetime.now(datetime.UTC)
        values = numbers({**self._logged, **(metrics or {})})
        new = Step(step, str(destination.place), now, values, self._policy.best)
        with collector_paused():
            walk = Capture()
            live = destination.checkpoint(state, self._metadata, walk)
            snapshot = Snapshot(destination.place, live, walk if self._overlap else None)
        # After the snapshot, since asking a data loader for its state may draw a seed.
        record = {"date": now, "metrics": values, "keep_best": self._policy.best, "random": random_state.get()}
        future = snapshot.write_later(lambda checkpoint: keeper.add(new, checkpoint, record, destination))
        if self._agreement:
            self._agreement.restart(step)
        self._pending.append((step, future))
        self._logged, self._resumed, self._saved_at = {}, None, time.monotonic()
        keeper.warn_of_unseen_metric(new)
        return future

    def wait(self) -> None:
        """Return once every save is on disk, or raise the error of one that failed."""
        background.settle(self.place.key, below=True)
        self._collect()

    def history(self) -> list[Step]:
        """The saved steps, oldest first, with their metrics and sizes."""
        self.wait()
        return history.list_steps(self.place) if Folder.find(self.place) else []

    def close(self) -> None:
        """Wait for the saves, and let another trainer have the run."""
        try:
            # All are heard, or those that queued up behind a full disk would fail the next run's saves.
            failures = [error for _, future in self._pending if not future.heard and (error := future.exception())]
            self._pending.clear()
            if failures:
                raise failures[0]
        finally:
            keeper, self._keeper, self._resumed = self._keeper, None, None
            if keeper is not None and all(future.done() for _, future in self._pending):
                keeper.release()

    def __enter__(self) -> Self:
        self._own()
        self._entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        self._entered = False
        self._end_steps(self._preemption, error)
        self.close()

    def _repr_html_(self) -> str:
        from ..display import run_html

        return run_html(self.place)

    def __repr__(self) -> str:
        return f"Run({str(self.place)!r})"

    def _own(self) -> Keeper | SharedKeeper:
        if self._keeper is None and self._team:
            from ..distributed.keeper import SharedKeeper

            self._keeper = SharedKeeper(self._folder, self._policy, self._team)
            self._agreement = self._keeper.agreement
        self._keeper = self._keeper or Keeper(self._folder, self._policy)
        return self._keeper

    def _destination(self, step: int) -> Destination:
        return Destination(self._folder.step(step), self._folder.format, self._compress, self._options)

    def _newest(self) -> int:
        return max([step for step, _ in self._pending] + self._own().numbers[-1:], default=-1)

    def _collect(self) -> None:
        """Raise the error of a save that has failed."""
        while self._pending and self._pending[0][1].done():
            if not (future := self._pending.pop(0)[1]).heard:
                future.result()


def _team(first: Destination, group: Any, timeout: float | None) -> Team | None:
    if not ranks.may_be_collective(group):
        return None
    if group is None:
        raise UsageError(
            f"This is one of {ranks.position()[1]} ranks, so Run needs to know who shares {first.place.parent}. "
            "Pass group=True and make the same calls on every rank, or group=False if only this rank uses the run."
        )
    from ..distributed import engines, saving

    if team := engines.team_of(group, timeout):
        saving.check_format(first)
    return team


def _step_number(step: Any, call: str) -> int:
    with suppress(TypeError):
        if (number := operator.index(int(step) if isinstance(step, float) and step.is_integer() else step)) >= 0:
            return number
    raise UsageError(f"{step!r:.40} is not a count of steps. Call {call} with a whole number.")


def _folder(existing: Folder | StrPath, name: str | None, format: str | None) -> Folder:
    if not isinstance(existing, Folder):
        place = locate(existing)
        if name is None:
            kind = formats.named(format or "native")
            name = DEFAULT_NAME + ("".join(kind.extensions[:1]) if getattr(kind.module, "SINGLE_FILE", False) else "")
        return Folder(place, name, format or formats.for_writing(place / name, None, {}).name)
    if name not in (None, existing.name) or format not in (None, existing.format):
        raise UsageError(
            f"{existing.place} keeps its steps as {existing.format}, named {existing.name!r}. "
            "Leave out format= and name=, or choose another folder."
        )
    return existing
