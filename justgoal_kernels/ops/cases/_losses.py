"""Settings that the losses' cases share."""

from typing import Any

import torch

# Held-out settings, as arguments of `draw_options`.
VARIATIONS: dict[str, dict[str, Any]] = {
    "mean": {"ignored": 0.3},
    "sum": {"reduction": "sum", "ignored": 0.3, "ignore_index": 1},
    "none": {"reduction": "none", "ignored": 0.3},
    "all ignored": {"reduction": "sum", "ignored": 1.0},
    "class weights": {"weight": torch.float32, "ignored": 0.3},
    "smoothing": {"label_smoothing": 0.2, "reduction": "none"},
    "softcap": {"softcap": 3.0, "z_loss": 0.01},
    "everything": {"weight": torch.bfloat16, "label_smoothing": 0.1, "softcap": 30.0, "z_loss": 0.01, "ignored": 0.3},
}
# In half precision, the reference's own rounding hides that of an option's arithmetic.
_FLOAT32 = {"dtype": torch.float32, "weight": torch.float32, "reduction": "none"}
EVERYTHING_IN_FLOAT32 = VARIATIONS["everything"] | VARIATIONS["softcap"] | _FLOAT32


# With so few classes, a row's unaligned ends often hold its peak.
FEW_IN_FLOAT32 = {"classes": range(33, 100, 2), "dtype": torch.float32, "bias": torch.float32}
