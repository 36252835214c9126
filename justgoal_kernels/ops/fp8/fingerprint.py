"""A fingerprint of each 128 x 128 block of a weight, by which the device sees that the block has changed.

It has two independent halves of 64 bits. For each, a patch of 8 x 8 values goes through NH, the universal hash of UMAC,
on which two patches collide for at most one key in 2^32. SplitMix64 then mixes the result with the patch's place, and
the block's patches are summed. So about one change in 2^64 goes unseen, unless it was made to fit these keys.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .recipe import BLOCK, blocks_in

WORDS = 4  # of int32. The first is odd, so zeros match no block.
_PATCH = 8
_LOW = 2**32 - 1


def _signed(value: int) -> int:
    return value - 2**64


def _mixed(values: Tensor | int, places: Tensor) -> Tensor:
    """Output number `places`, from 0, of SplitMix64 with the seeds `values`. int64 wraps around as uint64 does."""
    z = values + (places + 1) * _signed(0x9E3779B97F4A7C15)
    for shift, factor in ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)), (31, 1)):
        z = (z ^ ((z >> shift) & (2 ** (64 - shift) - 1))) * factor
    return z


def _patches(weight: Tensor) -> Tensor:
    """The values' bits as float32, padded with zeros: [..., row block, column block, patch, value], both row-major."""
    *batch, height, width = weight.shape
    bits, side = F.pad(weight.float().view(torch.int32), (0, -width % BLOCK, 0, -height % BLOCK)), BLOCK // _PATCH
    split = bits.reshape(-1, blocks_in(height), side, _PATCH, blocks_in(width), side, _PATCH)
    return split.permute(0, 1, 4, 2, 5, 3, 6).reshape(*batch, blocks_in(height), blocks_in(width), side**2, _PATCH**2)


def fingerprints(weight: Tensor) -> Tensor:
    """int32 [..., row block, column block, WORDS]: each half's sum of low words, then that of its high words."""
    patches, sums = _patches(weight), []
    patch_places, value_places = (torch.arange(size, device=weight.device) for size in patches.shape[-2:])
    for half in range(2):
        keyed = (patches + (_mixed(0, 2 * value_places + half) & _LOW)) & _LOW
        mixed = _mixed((keyed[..., 0::2] * keyed[..., 1::2]).sum(-1), 2 * patch_places + half)
        sums += [(mixed & _LOW).sum(-1), (mixed >> 32).sum(-1)]
    return torch.stack([sums[0] | 1, *sums[1:]], -1).to(torch.int32)
