"""What a backbone gets for its cache and its mask, in a one-token step that is to be replayed.

None of these is a tensor. Only our masks and our attention can open them, so no code of the model sees a length or an
unused slot. Code that tries raises, and the model then decodes as it did.
"""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ...runtime import branches
from ..patch.probe import Refused
from . import versions


class _Opaque:
    what: str

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

    def refuse(self, *args: Any) -> NoReturn:
        raise Refused(f"other code than our attention reads its {self.what}")

    __getitem__ = __bool__ = refuse

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        cls.refuse(cls)  # type: ignore[arg-type]


class Padding(_Opaque):
    """Stands for the `attention_mask`."""

    what, ndim = "attention_mask", 2

    def view(self, *shape: int) -> "Padding":
        """As GPT-2 does."""
        return self if len(shape) == 2 and shape[1] == -1 else self.refuse()


class StepMask(_Opaque):
    what = "mask"

    def __init__(self, window: int | None, given: bool = False) -> None:
        """One that the backbone was `given` is the whole mask of the layers that keep this window."""
        self.window, self.given = window, given


class Span(NamedTuple):
    """The device data of the layers that keep the same positions."""

    window: int | None  # how many keys a step of theirs has at most
    real: Tensor  # [B, capacity], false at the padding
    slot: Tensor  # [1], which the step's token takes


class Cached(_Opaque):
    """A layer's keys or values, with those of the step."""

    what = "cached keys or values"

    def __init__(self, buffer: Tensor, span: Span, masks: dict[Any, Tensor]) -> None:
        self.buffer, self._span, self._masks = buffer, span, masks

    def to(self, device: Any) -> "Cached":
        """As layers do that share another's keys."""
        return self if device == self.buffer.device else self.refuse()

    def visible(self, mask: Any) -> Tensor:
        """[B, 1, 1, capacity], made once in a step."""
        (kept, real, slot), window = self._span, mask.window
        if kept != window and (kept is not None or mask.given):
            raise Refused("its cache and its mask have different windows")
        if (kept, window) not in self._masks:
            slots = torch.arange(real.shape[1], device=real.device)
            seen = slots <= slot if window is None else (slots <= slot) & (slots > slot - window)
            self._masks[kept, window] = (real & seen)[:, None, None]
        return self._masks[kept, window]


class StepLayer(_Opaque, versions.CacheLayerMixin):
    what = "cache"

    def __init__(self, keys: Tensor, values: Tensor, span: Span, length: Tensor, masks: dict[Any, Tensor]) -> None:
        self._buffers, self._span, self._length, self._masks = (keys, values), span, length, masks
        self.is_sliding, self.updated = span.window is not None, False

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.updated:
            raise Refused("it updates a layer of its cache twice")
        self.updated = True
        return tuple(branches.side_by_side(self._append, list(zip(self._buffers, (keys, values), strict=True))))

    def _append(self, pair: tuple[Tensor, Tensor]) -> Cached:
        buffer, new = pair
        fits = new.shape == (*buffer.shape[:2], 1, buffer.shape[3])
        if not fits or (new.dtype != buffer.dtype and torch.promote_types(new.dtype, buffer.dtype) != buffer.dtype):
            raise Refused("its new keys or values are not like those in its cache")
        buffer.index_copy_(2, self._span.slot, new.to(buffer.dtype))
        return Cached(buffer, self._span, self._masks)

    def get_seq_length(self) -> Any:
        """On the device, as a static cache has it."""
        return self._length + int(self.updated)

    lazy_initialization = get_mask_sizes = get_max_length = _Opaque.refuse


class StepCache(versions.DynamicCache):
    def __init__(self, layers: list[Any], padding: Any) -> None:
        versions.Cache.__init__(self, layers=layers)
        self.padding = padding

    def mask(self, maker: Any, options: dict[str, Any]) -> StepMask:
        """What the mask maker means, for a call that has only options which are known."""
        if options["attention_mask"] is not self.padding or isinstance(self.padding, dict):
            raise Refused("its masks are not made from its attention_mask")
        if maker.__name__ not in versions.MAKER_SLIDES:
            raise Refused("its masks have chunks")
        return StepMask(versions.mask_window(options["config"], versions.MAKER_SLIDES[maker.__name__]))


def step_cache(options: dict[str, Any]) -> StepCache | None:
    """The one among a mask maker's options."""
    for name in versions.CACHE_VARIABLES:
        if isinstance(cache := options.get(name), StepCache):
            return cache
    return None
