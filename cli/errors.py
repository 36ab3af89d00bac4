"""What this package raises."""


class RunError(ValueError):
    """A command line, a config or a run folder that cannot be used."""
