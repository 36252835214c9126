"""The cases of `token_logprobs`."""

from typing import Any

from ...runtime.specs.cases import Case
from ._head import head_cases
from ._losses import FEW_IN_FLOAT32


def cases() -> list[Case]:
    some: dict[str, Any] = {"tokens": range(200, 900), "hidden": range(64, 600, 8), "classes": range(500, 20000)}
    aligned = some | {"classes": range(504, 20000, 8)}
    return [
        Case("t8192 h2048 v151936", "timed", {"tokens": 8192, "hidden": 2048, "classes": 151936}),
        Case("t8192 h1600 v50257", "timed", {"tokens": 8192, "hidden": 1600, "classes": 50257}),
        Case("temperature", "parity", some | {"temperature": 0.6, "ignored": 0.3, "ignore_index": 1}),
        Case("softcap", "parity", some | {"temperature": 1.7, "softcap": 3.0}),
        Case("float32 everything", "parity", some | FEW_IN_FLOAT32 | {"temperature": 1.7, "softcap": 3.0}),
        Case("logprobs alone", "parity", some | {"ignored": 0.3}, graded=(0,)),
        Case("entropy alone", "parity", some | {"ignored": 1.0}, graded=(1,)),
        Case("aligned temperature", "parity", aligned | {"temperature": 0.6, "ignored": 0.3, "ignore_index": 1}),
        Case("aligned softcap", "parity", aligned | {"temperature": 1.7, "softcap": 3.0}),
        Case("aligned logprobs alone", "parity", aligned | {"ignored": 0.3}, graded=(0,)),
        Case("aligned entropy alone", "parity", aligned | {"ignored": 1.0}, graded=(1,)),
        *head_cases({}),
    ]
