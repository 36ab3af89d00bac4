"""What this package raises."""


class MeasurementError(ValueError):
    """A measurement that is set up wrongly, or asked of a model that cannot give it."""
