"""The tests of the search can fail."""

import pytest
from search.mutants import MUTANTS


@pytest.mark.parametrize(
    "mutant",
    [
        pytest.param(mutant, id=f"{step}: {fault}")
        for step, faults in MUTANTS.items()
        for fault, mutant in faults.items()
    ],
)
def test_a_mutant_is_caught(mutant):
    with mutant.applied(), pytest.raises(AssertionError):
        mutant.test()
