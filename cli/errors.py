"""What this package raises and warns with."""


class RunError(ValueError):
    """A command line, a config or a run folder that cannot be used."""


class RunWarning(UserWarning):
    """A run can be read, but part of its record is missing."""
