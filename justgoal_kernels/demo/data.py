"""Real text that every machine has: Python's own manual and standard library, as bytes."""

import importlib.util
import random
import sysconfig
from pathlib import Path

import torch
from torch import Tensor

from ..runtime.errors import UsageError

VOCABULARY = 256


def documents() -> list[bytes]:
    """The topics of `help()`, and the top-level definitions of the standard library's modules."""
    found: list[bytes] = []
    if importlib.util.find_spec("pydoc_data"):
        from pydoc_data.topics import topics

        found += [text.encode() for text in topics.values()]
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        found += [part for part in path.read_bytes().split(b"\n\n\n") if len(part) >= 200]
    if not found:
        raise UsageError("the demo trains on the source of Python's standard library, which this Python lacks")
    return found


def batches(steps: int, batch: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, next tokens and document ids, each [steps, batch, length]. No target crosses into another document."""
    pool, shuffler = documents(), random.Random(0)
    text, sizes = bytearray(), []
    while len(text) <= steps * batch * length:
        for document in shuffler.sample(pool, len(pool)):
            text += document[:length]
            sizes.append(min(len(document), length))
    tokens = torch.frombuffer(text, dtype=torch.uint8)[: steps * batch * length + 1].long()
    ids = torch.repeat_interleave(torch.tensor(sizes))[: len(tokens)]
    targets = tokens[1:].masked_fill(ids[1:] != ids[:-1], -100)
    shape = (steps, batch, length)
    return tokens[:-1].view(shape), targets.view(shape), ids[:-1].view(shape)
