"""The errors that CAS reports without a traceback."""


class CasError(Exception):
    """Something went wrong that a sentence can explain. The command line exits with 1."""


class InputError(CasError, ValueError):
    """The user can fix this, and the message says how. The command line exits with 2."""


class NotFoundError(InputError):
    """A study or trial of that name does not exist."""


class ConflictError(InputError):
    """The request is sound, but the study's present state rules it out."""


class DamagedFileError(InputError):
    """A stored file is missing, cut short or not what its name says."""
