"""What this package raises."""


class ModelError(ValueError):
    """A model setting that cannot be used, or a run that cannot go on."""


def first_line(error: Exception) -> str:
    """The start of a library's message, which may go on for a page."""
    return str(error).strip().partition("\n")[0][:200]
