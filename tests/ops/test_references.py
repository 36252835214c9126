"""Each op's references against its fallback and autograd, in float64, on small forms of the gate's cases."""

import dataclasses

import pytest
import torch
from support import assert_near, needed_gradients

from justgoal_kernels.gate.baselines import gradients
from justgoal_kernels.gate.samples import Sample, cases_of, reference
from justgoal_kernels.ops.attention import reference as attention
from justgoal_kernels.ops.losses import head
from justgoal_kernels.runtime.specs.definition import OPS

HEADS = {"length": 37, "batch": 2, "heads": 4, "key_heads": 2}
SMALL = HEADS | {"rows": 7, "tokens": 9, "classes": 45, "hidden": 12}
CASES = [
    pytest.param(op, case, id=f"{op.name} {case.name}")
    for op in OPS.values()
    for case, name in cases_of(op, "parity", op.classes)
    if op.backward and case.pieces == 1 and "80,000" not in case.name
    if name not in ("medium", "wide", "aligned", "ragged") and not name.startswith(("d128", "d256", "d512"))
]


@pytest.mark.parametrize(("op", "case"), CASES)
def test_references_agree_with_torch_and_autograd(op, case, monkeypatch):
    monkeypatch.setattr(attention, "SCORES_PER_BLOCK", 3000)
    monkeypatch.setattr(head, "BLOCK_BYTES", 1600)
    params = {name: torch.float64 if getattr(v, "is_floating_point", False) else v for name, v in case.params.items()}
    params |= HEADS if op.name.endswith("attention") else {name: SMALL[name] for name in SMALL.keys() & params.keys()}
    if case.name.startswith(("mask ", "decode ")):
        params |= {"key_length": params.get("key_length") and 45, "dim": 8}
    sample = Sample(op.name, "backward", dataclasses.replace(case, params=params | {"dtype": torch.float64}), 0)
    args, grads = sample.draw("cpu")
    trainable, leaves = sample.trainable(args)
    # Torch draws another mask, so test_attention_dropout.py has an oracle for that op's forward.
    results = op.forward.reference(trainable) if op.name == "dropout_attention" else op.fallback(trainable)
    for value, truth in zip(op.forward.reference(args), results, strict=False):
        torch.testing.assert_close(value, truth)

    later = sample.inputs("cpu")
    expected = needed_gradients(sample, args, op.backward.reference(later))
    for value, truth in zip(expected, gradients(results, leaves, grads), strict=True):
        assert_near(value, truth)
    for spec, inputs in ((op.forward, args), (op.backward, later)):
        described = [
            [t if t is None else (t.shape, t.dtype) for t in f(inputs)] for f in (spec.allocate, spec.reference)
        ]
        assert described[0] == described[1]


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_every_class_has_timed_and_held_out_cases_and_every_case_a_class(op):
    for kind in ("timed", "parity"):
        found = cases_of(op, kind, op.classes, seed=3)
        assert {name for _, name in found} == set(op.classes)
        assert len(found) == sum(case.kind == kind for case in op.cases)
    assert len({case.name for case in op.cases}) == len(op.cases)


def test_a_reference_in_pieces_joins_rows_and_sums_the_rest():
    op = OPS["rms_norm"]
    case = dataclasses.replace(op.cases[0], params={"rows": 11, "width": 8, "dtype": torch.float64})
    args = Sample("rms_norm", "backward", case, 0).inputs("cpu")
    torch.testing.assert_close(reference(op.backward, args, pieces=4), list(reference(op.backward, args)))


@pytest.mark.parametrize(
    ("name", "flops"), [("d128 full", 4 * 16 * 4096**2 * 512), ("window1024", 2 * 32 * 7864832 * 512)]
)
def test_attention_counts_only_the_pairs_that_meet(name, flops):
    op = OPS["attention"]
    args = Sample(op.name, "forward", next(case for case in op.cases if case.name.endswith(name)), 0).inputs("meta")
    on_cpu = args._replace(query=torch.zeros((), dtype=args.query.dtype).expand(args.query.shape))
    on_cpu = on_cpu._replace(key=on_cpu.query[:, : args.key.shape[1]])
    assert op.forward.work(on_cpu)[0] == flops
