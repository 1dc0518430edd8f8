"""Finding the step to go on from."""

from __future__ import annotations

import errno
import warnings
from typing import TYPE_CHECKING, Any

from ..api.loading import Reading
from ..errors import CheckpointWarning, DamagedCheckpointError, NotFoundError, UnknownFormatError, some
from ..frameworks import random_state
from .keeper import Keeper

if TYPE_CHECKING:
    from ..distributed.keeper import SharedKeeper


def resume(keeper: Keeper | SharedKeeper, reading: Reading, wanted: int | None, options: dict[str, Any]) -> int:
    """Restore the newest good step, or the wanted one, and move those after it out of the way."""
    folder = keeper.folder
    if wanted and not (wanted in keeper.numbers and folder.is_committed(wanted)):
        choices = some(folder.newest_first(), 10) or "none"
        raise NotFoundError(f"{folder.place} has no step {wanted}. It has: {choices}.", errno.ENOENT)
    damage: dict[int, str] = {}
    found = 0
    for number in reversed(keeper.numbers) if wanted is None else [wanted] if wanted in keeper.numbers else []:
        # Restoring checks every byte that it reads, and the next candidate overwrites whatever this one did.
        try:
            if (record := keeper.record(number)) is None:
                continue
            reading.run(folder.step(number), format=folder.format, **options)
        except (DamagedCheckpointError, UnknownFormatError) as error:
            damage[number] = str(error)
            continue
        random_state.put(record["random"])
        if "ranks" in record:
            warnings.warn(
                f"Step {number} of {folder.place} was saved by another number of ranks ({record['ranks']}), so the "
                "global random generators were not restored. Seed them, differently on each rank.",
                CheckpointWarning,
                stacklevel=4,
            )
        found = number
        break
    else:
        # Nothing is set aside here, or the next start would find an empty run and begin again.
        if damage:
            reasons = "".join(f"\n  step {number}: {why}" for number, why in list(damage.items())[:5])
            raise DamagedCheckpointError(
                f"{folder.place} has no good step to resume from. Repair one, or move the run to start over.{reasons}"
            )
    for number in [number for number in reversed(keeper.numbers) if number > found]:
        target = keeper.set_aside(number, "damaged" if number in damage else "abandoned")
        why = f" It is damaged: {damage[number].partition(' Copy it again')[0]}" if number in damage else ""
        message = f"Resuming {folder.place} from step {found}. Step {number} was skipped and moved to {target}.{why}"
        warnings.warn(message, CheckpointWarning, stacklevel=4)
    return found
