"""The cases of `rope`."""

from ...runtime.specs.cases import Case
from ._rotary import rotary_cases


def cases() -> list[Case]:
    return rotary_cases()
