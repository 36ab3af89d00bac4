"""What this package raises and warns with."""


class GaugeError(ValueError):
    """A gauge, an optimizer setting or an example input that cannot be used."""


class GaugeWarning(UserWarning):
    """Training can go on, but a gauge is not what the caller takes it for."""
