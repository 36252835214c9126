"""Uses the package once for each argument, with the private names in that argument hidden from it.

Only the package's look-up fails, as after a renaming: torch's own code still finds what it needs.
"""

import gc
import multiprocessing
import pkgutil
import sys
import warnings

import pytest  # noqa: F401
import torch
import torch._dynamo
import torch.nn.functional as F
import triton  # noqa: F401  (loaded once, before the forks)
from torch.autograd import forward_ad


def use_without(names):
    def resolve(name, real=pkgutil.resolve_name):
        return real("torch:renamed" if name in names else name)

    pkgutil.resolve_name = resolve
    warnings.simplefilter("ignore")
    from support import DEVICE, HALF, assert_near, assert_same_function, leaf, naive_rms_norm

    import justgoal_kernels as jg
    from justgoal_kernels import _compat

    assert not any(_compat.NAMES.get(name) for name in names)

    def norm(x, weight=None):
        return jg.rms_norm(x, None, weight, 1e-6)

    x = leaf(2, 9, dtype=torch.float32)
    for _ in range(2):
        assert_same_function(norm, naive_rms_norm, x)
    assert ("Direct" in type(norm(x).grad_fn).__name__) == (not _compat.LACKING_FOR_KERNELS)
    assert_near(torch.func.vmap(norm)(x), naive_rms_norm(x))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), x.detach().flip(1))
        assert_near(*(forward_ad.unpack_dual(function(dual)).tangent for function in (norm, naive_rms_norm)))
    with jg.override():
        assert_near(F.rms_norm(x, (9,), eps=1e-6), naive_rms_norm(x))
    with torch.autocast(DEVICE, HALF):
        assert jg.attention(*[x[None, None].double()] * 3).dtype == torch.float64
    labels = torch.tensor([1, 2], device=DEVICE)
    assert_near(jg.cross_entropy(x.double(), labels, size_average=False), F.cross_entropy(x.double(), labels) * 2)
    param = torch.ones(4, dtype=torch.float64, device=DEVICE)
    optimizer, param.grad = jg.optim.AdamW([param], 0.5, eps=0.0, weight_decay=0.0, max_grad_norm=1.0), param.clone()
    optimizer.step()
    assert_near(param, torch.full_like(param, 0.5))
    assert optimizer.grad_norm == 2


if __name__ == "__main__":
    with forward_ad.dual_level():  # its first use takes a second
        forward_ad.make_dual(torch.ones(1), torch.ones(1))
    gc.freeze()
    for argument in sys.argv[1:]:
        child = multiprocessing.get_context("fork").Process(target=use_without, args=(argument.split(),))
        child.start()
        child.join()
        print("failed" if child.exitcode else "passed", argument)
