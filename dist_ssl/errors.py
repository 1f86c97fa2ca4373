"""Faults that the command line reports as one message, with no traceback."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self


class Failure(Exception):
    """Something went wrong that another launch may get past."""

    exit_status = 1
    # True once every rank holds this fault, so that only the first rank prints it.
    shared = False
    # True if each rank has met this by itself, before they could talk.
    on_every_node = False
    # True if the same command would fail in the same way again.
    lasting = False

    def on_all_ranks(self) -> Self:
        self.shared = True
        return self


class UserError(Failure):
    """A mistake in the user's input. The message names the cause and the way out."""

    exit_status = 2
    lasting = True


class InUse(UserError):
    """Another job holds the folder. After a restart, that may be the last launch on its way out.

    Its arguments are the folder and, if it is known, a record with that job's `pid` and `host`.
    """

    lasting = False

    def __str__(self) -> str:
        folder, *known = self.args
        job = "".join(f" (process {meta.get('pid')} on {meta.get('host')})" for meta in known)
        return f"{folder} is in use by a running job{job}. Stop that job, or choose another folder."


class TakenOver(UserError):
    """This launch was taken for dead. Its argument is the folder."""

    def __str__(self) -> str:
        return f"Another launch has taken over {self.args[0]}. This one ends."


class Stopped(Failure):
    """A signal asked the job to stop."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number, self.exit_status = signal_number, 128 + signal_number

    def __str__(self) -> str:
        return f"Stopped by signal {self.args[0]}. Run the same command to go on."


@contextmanager
def met_by_every_rank() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        error.on_every_node = True
        raise


def missing_extra(purpose: str, extra: str) -> UserError:
    return UserError(
        f"{purpose} needs the '{extra}' extra. In a clone of dist-ssl: pip install '.[{extra}]'"
    )


def as_failure(error: BaseException) -> Failure:
    """Any error in a form that can travel to another process. Only bugs keep their traceback."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, OSError):
        return Failure(str(error))
    return Failure("".join(traceback.format_exception(error)).rstrip())
