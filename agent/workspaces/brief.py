"""The brief: a goal and its constraints, with no advice on how to reach it."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from justgoal_kernels import launch
from justgoal_kernels.gate import held, recorded
from justgoal_kernels.gate.samples import Sample, cases_of
from justgoal_kernels.gate.static import MAX_BYTES, MAX_TOTAL_BYTES
from justgoal_kernels.ops.common import KERNEL_DTYPES
from justgoal_kernels.runtime.plans.plan import dtype_name
from justgoal_kernels.runtime.plans.target import PORTABLE_ARCHS
from justgoal_kernels.runtime.specs.cases import Case
from justgoal_kernels.runtime.specs.definition import Op, Spec
from justgoal_kernels.runtime.stored.files import CSRC, read_text
from justgoal_kernels.runtime.stored.shapes import Shape

from ..admission.sweep import MAX_VARIANTS
from .excerpts import reference_source

_TEMPLATE = """\
# Goal: the fastest correct `{op}` for {arch}

Write GPU kernels for {directions} of `{op}`. Make the timed cases below as fast as you can.
{language} A profiler may be available: try `ncu`.

## Shape classes

{classes}

## Timed cases

Each call is timed on the card that runs the gate, and starts with a cold L2 cache.{labels}

{cases}

## What to compute

Kernels get floating tensors in {dtypes}. Arithmetic accumulates in float32. `compute_dtype` is float32, or float64
where the gate has widened the reference's inputs to that.

```python
{reference}
```

## What to hand in

Put files named {names} in `candidates/`, each with a docstring that gives the algorithm, and
with these two functions:

```python
def supports(...) -> str | None: ...  # None, or why it refuses; it must accept all of its classes
def launch(...) -> None: ...  # fills the outputs
```

Each takes the arguments that it needs, by name:

{arguments}

Both run on meta tensors, laid out as the docstrings above say; a vector is contiguous unless they say otherwise. Every
tensor starts on a 16-byte boundary, and none is empty. They may take views, but call nothing else in torch. They may
import `math`, `typing`, `collections.abc`, `contextlib.contextmanager`, `triton`, `triton.language`, `Tensor`,
torch's dtypes, and these from `justgoal_kernels.launch`:

```python
{helpers}
```

`include/` has the only CUDA headers that the library provides. Include one by its name.

A kernel may have more files, of other names. They are laid over a tree of all kernels, and named from its root:

| The file | Is used as |
| --- | --- |
| `candidates/tiles.py` | `from generated.{op}.{arch}.tiles import NAME` |
| `candidates/tiles.cuh` | `#include "{op}/{arch}/tiles.cuh"` |
| `candidates/_shared/TOPIC/tiles.py`, or any `OP/ARCH/` | `from generated._shared.TOPIC.tiles import NAME` |

{start}

Two optional top-level literals are read and removed. `CLASSES = ["a", "b"]` claims only some classes.
`SWEEP = {{"NAME": [1, 2]}}` tries each combination of values for the top-level constants that it names, `CLASSES`
included; a list of such tables tries each table in turn. A file may have {most} variants.

## Constraints

- Every output is compared with the reference in higher precision, on {unseen} that are not shown here.
  The worst element and the L2 error must stay within twice the reference's own error in the same dtype, or a few ulp.
- Write every element of every output. {inputs} Touch no other memory. Keep no state between calls.
- {products}{float16}
- The same inputs give the same bits, also in hundreds of launches beside another process. compute-sanitizer must find
  nothing.
- A timed case whose FLOPs would take an H100 longer than its bytes is also timed while another kernel holds
  {held_sms} of every {of_sms} SMs, as a collective does. It must give the same bits. If it takes {short_us} us or more
  alone, it may take at most {held_limit} times as long then.
- No autotuning{variants}. At most {kib} KiB of source in a file, and {total_kib} KiB in a kernel.
- A kernel replaces the current one of its class only if it is faster beyond the noise, and no case is clearly slower.

## How to check

```
jg-agent evaluate . --compile-only   # needs no GPU; the timed cases only; reports registers and spills
jg-agent evaluate . --screen-only    # parity on the timed cases, and their times
jg-agent evaluate .                  # the whole gate, for the fastest of each class
```
"""
_FROM_SCRATCH = """\
A kernel may use no file but yours. If another kernel of the tree has a file of the same name, yours would replace it,
and the gate says so; rename yours then."""
_FROM_PRESENT_CODE = """\
`start/` has this op's present kernels and all that they use, laid out as in the tree. A kernel may use those files, but
for entry points. To change one, put your version in `candidates/`. Every other kernel that uses it then goes through
the gate too, and may not get slower."""


def _describe(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, Tensor):
        strides = "" if value.is_contiguous() else f" strides {value.stride()}"
        return f"{dtype_name(value.dtype)}{list(value.shape)}{strides}"
    return repr(value) if isinstance(value, tuple | str) else f"{value:.4g}"


def describe_case(op: Op, case: Case, spec: str = "forward") -> str:
    args = Sample(op.name, spec, case, 0).inputs("meta")
    exact = op.specs[spec].scalars if case.shape else ()  # a kernel may fix these, so it needs every digit
    named = [(name, value) for name, value in args._asdict().items() if value is not None]
    return ", ".join(f"{name}={value if name in exact else _describe(value)}" for name, value in named)


def _helpers() -> str:
    functions = [getattr(launch, name) for name in launch.__all__ if name != "CudaFile"]
    texts = [f'class CudaFile:\n    """{inspect.getdoc(launch.CudaFile)}"""']
    for function in [launch.CudaFile.run, *functions]:
        head, docstring, _ = inspect.getsource(function).split('"""', 2)
        texts.append(f'{head}"""{docstring}"""')
    return "\n\n".join(texts)


def _arguments(spec: Spec) -> str:
    filled = ", ".join(spec.outputs + spec.updates)
    return f"- {spec.name}: inputs `{', '.join(spec.inputs._fields)}`; fills {f'`{filled}`' if filled else 'nothing'}"


def _scope(op: Op, classes: Sequence[str], shape: Shape | None) -> str:
    if not shape:
        rule = "A kernel must be right on every input of the classes that it claims: any size, dtype, stride and option"
        return f"{rule}.\n\n" + "\n".join(f"- `{name}`: {op.classes[name]}" for name in classes)
    text = (
        f"The only class is `{classes[0]}`, the timed case below. A kernel is run on exactly its sizes, dtypes, "
        "strides and options, and may fix them all, but must be right for any values in the tensors."
    )
    if shape["gradients"]:
        inputs = describe_case(op, recorded.cases_for(shape, classes[0])[0], "backward")
        text += f"\n\nThe backward gets {inputs}."
        if op.results > 1:
            text += " A gradient that its type lets be None may be."
    return text


def brief(op: Op, arch: str, classes: Sequence[str], shape: Shape | None = None, from_scratch: bool = False) -> str:
    specs = [op.specs[name] for name in (recorded.specs_of(shape) if shape else op.specs)]
    language = f"Use Triton, or CUDA in a `.cu` file of the same name, for {arch} alone."
    if arch == "portable":
        language = f"Use Triton. The kernels must compile for {', '.join(PORTABLE_ARCHS)}, within each one's memory."
    timed = cases_of(op, "timed", classes, shape=shape)
    all_scored = "target" in op.forward.tensors and not any(case.params.get("ignored") for case, _ in timed)
    cases = [f"- {case.name} (class `{name}`): {describe_case(op, case)}" for case, name in timed]
    return _TEMPLATE.format(
        op=op.name,
        directions=" and ".join(f"the {spec.name}" for spec in specs),
        names=" and ".join(f"`{spec.name}*.py`" for spec in specs),
        inputs="Leave the other inputs unchanged." if op.forward.updates else "Leave inputs unchanged.",
        products=f"`matmul()` is {'' if op.forward.products else 'not '}allowed for this op.",
        float16="" if op.float16_intermediates else " Round to float16 only in calls with float16 or 8-bit tensors.",
        arch=arch,
        labels=" No label is ignored." if all_scored else "",
        dtypes=", ".join(map(dtype_name, KERNEL_DTYPES)),
        most=MAX_VARIANTS,
        held_sms=held.HELD_SMS,
        of_sms=held.OF_SMS,
        short_us=held.SHORT_US,
        held_limit=held.LIMIT,
        language=language,
        classes=_scope(op, classes, shape),
        unseen="values" if shape else "seeds, shapes and layouts",
        variants="" if shape else ", and no new compiled variant for each batch size or sequence length",
        cases="\n".join(cases),
        reference=reference_source(specs),
        arguments="\n".join(map(_arguments, specs)),
        helpers=_helpers(),
        kib=MAX_BYTES // 1024,
        total_kib=MAX_TOTAL_BYTES // 1024,
        start=_FROM_SCRATCH if from_scratch else _FROM_PRESENT_CODE,
    )


def includes() -> dict[str, str]:
    """The primitives."""
    return {path.name: read_text(path) for path in sorted(CSRC.glob("*.cuh"))}
