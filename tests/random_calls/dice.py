"""Sizes, dtypes, strides and values, drawn from a seed."""

import itertools
import math
import random

import torch

from justgoal_kernels.runtime.plans.plan import span


class Dice(random.Random):
    """`dtypes` are those to draw from. `large` sizes are for a GPU. `tiled` ones are small but for tensor cores."""

    def __init__(self, seed, device, dtypes, large=False, tiled=False):
        super().__init__(seed)
        self.device, self.dtypes, self.large, self.tiled = device, dtypes, large, tiled

    def flip(self, chance=0.5):
        return self.random() < chance

    def maybe(self, value, chance=0.5):
        return value if self.flip(chance) else None

    def some(self, **choices):
        """About half of these options, each with one of its values."""
        return {name: self.choice(values) for name, values in choices.items() if self.flip()}

    def size(self, small, large=None, unit=1):
        """A multiple of `unit`, up to one of the two limits. Half of them lie on or beside a power of two."""
        most = (large if self.large and large else min(large or small, 4 * small) if self.tiled else small) // unit
        edge = 2 ** self.randrange(most.bit_length()) + self.choice([-1, 0, 0, 1])
        return unit * (min(max(edge, 1), most) if self.flip() else self.randint(1, most))

    def width(self, small, large=None):
        """Kernels have other paths for multiples of 8."""
        return self.size(small, large, 8 if self.tiled else self.choice([1, 8]))

    def leading(self, small, large):
        return [*[self.randint(1, 3)] * self.flip(), self.size(small, large)]

    def dtype(self, half=False):
        """With `half`, for an op whose kernels take nothing wider."""
        narrow = half and torch.float64 not in self.dtypes
        return self.choice([dtype for dtype in self.dtypes if dtype.itemsize == 2 or not narrow])

    def beside(self, dtype):
        """The dtype of a parameter, which may be float32 beside a half input."""
        return torch.float32 if dtype.itemsize == 2 and self.flip(0.3) else dtype

    def laid_out(self, values, shared=False):
        """The values in random strides, with NaN in the gaps. If `shared`, all along one axis may be its first."""
        if values.ndim == 0 or self.flip(0.7 if self.tiled else 0.4):
            return values.contiguous()
        order = self.sample(range(values.ndim - 1), values.ndim - 1)
        order.insert(self.randrange(values.ndim) if self.flip(0.2) else len(order), values.ndim - 1)
        strides, step = [0] * values.ndim, 1 + self.flip(0.1)
        for axis in reversed(order):
            strides[axis], step = step, step * values.shape[axis] + self.choice([0, 0, 0, 1, 8, 16])
        offset, filler = self.choice([0, 0, 1, 8]), torch.nan if values.is_floating_point() else 1
        memory = values.new_full((offset + span(values.shape, strides),), filler)
        tensor = memory.as_strided(values.shape, strides, offset).copy_(values)
        return (
            tensor.narrow(self.randrange(values.ndim), 0, 1).expand_as(tensor) if shared and self.flip(0.15) else tensor
        )

    def noise(self, *shape):
        return torch.randn(shape, device=self.device)

    def constant(self, values, dtype=None):
        return self.laid_out(values.to(self.device, dtype))

    def leaf(self, values, dtype):
        """Most need a gradient."""
        return self.laid_out(values.to(dtype), shared=True).detach().requires_grad_(self.flip(0.75))

    def data(self, dtype, *shape):
        return self.leaf(self.noise(*shape), dtype)

    def weight(self, dtype, *shape):
        """Its products with `data` are of order one."""
        return self.leaf(self.noise(*shape) / shape[-1] ** 0.5, dtype)

    def vector(self, dtype, *shape):
        """An optional parameter."""
        return self.maybe(self.data(self.beside(dtype), *shape), 0.7)

    def integers(self, values, *shape):
        tensor = torch.tensor(values).view(shape or -1)
        return self.constant(tensor, self.choice([torch.int32, torch.int64]))

    def labels(self, shape, classes, ignore_index):
        """The first counts, if there is a class for it."""
        others = (self.choice([ignore_index, *self.choices(range(classes), k=3)]) for _ in range(math.prod(shape) - 1))
        return self.integers([classes - 1, *others], *shape)

    def offsets(self, total, count):
        """Of `count` sequences, which may be empty and may leave a tail."""
        ends = sorted(self.choice([0, total, *self.choices(range(total + 1), k=4)]) for _ in range(count - 1))
        return [0, *ends, total if self.flip(0.7) else self.randint(max([0, *ends]), total)]

    def runs(self, batch, length, ids):
        """[batch, length] ids in runs of any length."""
        runs = ([self.choice(ids)] * self.size(length) for _ in itertools.count())
        return self.integers(list(itertools.islice(itertools.chain.from_iterable(runs), batch * length)), batch, length)
