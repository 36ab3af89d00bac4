"""What this package raises."""


class DataError(ValueError):
    """A data setting or a file that cannot be used."""
