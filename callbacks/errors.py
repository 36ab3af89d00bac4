"""What this package raises, and warns of."""


class MeasurementError(ValueError):
    """A measurement that is set up wrongly, or asked of a model that cannot give it."""


class MeasurementWarning(UserWarning):
    """Part of a model could not be measured. The results for the rest stand."""
