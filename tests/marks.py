"""Which cases of a matrix `make test` runs. `make test-all` runs them all."""

import pytest


def quick_only(chosen, cases):
    """`cases` as parameters, all but the `chosen` ones marked slow. A tuple is several values."""
    cases = list(cases)
    assert all(case in cases for case in chosen)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=[] if case in chosen else [pytest.mark.slow],
        )
        for case in cases
    ]
