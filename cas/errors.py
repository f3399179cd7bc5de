"""The errors that CAS reports without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class CasError(Exception):
    """Something went wrong that a sentence can explain. The command line exits with 1."""


class InputError(CasError, ValueError):
    """The user can fix this, and the message says how. The command line exits with 2."""

    key: str | None = None
    """The part of the request that is at fault, where that is known."""


@contextmanager
def about(key: str) -> Iterator[None]:
    """An `InputError` from within is that key's, unless it knows better."""
    try:
        yield
    except InputError as error:
        error.key = error.key or key
        raise


class FieldError(InputError):
    """The field that holds the text has to be chosen."""

    key = "field"
    choices: tuple[str, ...] = ()


class BusyError(CasError):
    """There is too much to do already. The same request may succeed later."""


class NotFoundError(InputError):
    """A study or trial of that name does not exist."""


class ConflictError(InputError):
    """The request is sound, but the study's present state rules it out."""


class DamagedFileError(InputError):
    """A stored file is missing, cut short or not what its name says."""
