"""`hivemem expire` and `erase`, which reach across the parts."""

from contextlib import closing
from typing import Annotated

import typer

from langchain_hivemem.cli import output
from langchain_hivemem.conventions.clock import Clock, parse_span
from langchain_hivemem.database import Database

commands = typer.Typer()


@commands.command()
def expire(
    older_than: Annotated[str, typer.Option(help="How long idle, such as 30d, 12h or 2w.")],
    yes: output.YesOption = False,
) -> None:
    """Delete the threads and artifacts that have been idle for a time. Notes stay."""
    if (span := parse_span(older_than)) is None:
        raise typer.BadParameter(
            f"{older_than!r} is no span; write one such as 30d, 12h or 2w",
            param_hint="--older-than",
        )
    from langchain_hivemem.checkpoints.storage import deletion as threads
    from langchain_hivemem.task_memory import deletion as artifacts

    clock = Clock()
    idle_threads, idle_artifacts = threads.idle_for(span, clock), artifacts.idle_for(span, clock)
    with closing(Database(None)) as database:
        found = threads.count(database, idle_threads), artifacts.count(database, idle_artifacts)
        if not any(found):
            output.say(f"Nothing in {database.name} has been idle for {older_than}.")
            return
        output.confirm(f"Delete {_listed(*found)} from {database.name}?", yes=yes)
        deleted = (
            threads.delete(database, clock.now(), idle_threads),
            artifacts.delete(database, idle_artifacts),
        )
    output.say(f"Deleted {_listed(*deleted)}.")


@commands.command()
def erase(
    user_id: Annotated[str, typer.Argument(help="The user_id of their runs.")],
    yes: output.YesOption = False,
) -> None:
    """Delete a user's threads, artifacts and notes, with their vectors."""
    from langchain_hivemem import HiveSaver, Notes, TaskMemory
    from langchain_hivemem.checkpoints.storage import deletion as threads
    from langchain_hivemem.notes import erasure
    from langchain_hivemem.task_memory import deletion as artifacts

    with closing(Database(None)) as database:
        found = (
            threads.count(database, threads.of_user(user_id)),
            artifacts.count(database, artifacts.of_user(user_id)),
            erasure.count(database, user_id),
        )
    # Finding nothing is no reason to stop: an earlier deletion may have left traces.
    output.confirm(f"Erase {_listed(*found)} of {user_id!r} from {database.name}?", yes=yes)
    with HiveSaver() as saver, TaskMemory() as memory, Notes() as notes:
        erased = [part.delete_user(user_id) for part in (saver, memory, notes)]
    output.say(f"Erased {_listed(*erased)}.")


def _listed(*counts: int) -> str:
    *first, last = map(output.count, counts, ("thread", "artifact", "note"))
    return f"{', '.join(first)} and {last}"
