"""What this package raises."""


class ModelError(ValueError):
    """A model setting that cannot be used, or a run that cannot go on."""
