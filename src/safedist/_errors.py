"""The exceptions that safedist raises."""


class SafedistError(RuntimeError):
    """The base of safedist's errors; a RuntimeError, as torch's own distributed errors are."""

    __module__ = "safedist"


class ConfigError(SafedistError):
    """An argument or a variable is wrong, or the ranks' settings contradict each other."""

    __module__ = "safedist"


class ModelMismatchError(SafedistError):
    """The ranks of a group hold different models."""

    __module__ = "safedist"
