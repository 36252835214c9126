"""The draws of shapes that no kernel was tuned on."""

import json

import pytest
from support import ROOT

from bench import drawn
from bench.drawn_rows import KINDS
from justgoal_kernels.runtime.dispatch.routing import validate


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_repeats_its_draw_of_valid_calls_on_every_model(kind):
    first, again, other = ([each.case for each in drawn.drawn(kind, seed, 40)] for seed in (1, 1, 2))
    assert first == again != other
    for sample in drawn.drawn(kind, 1, len(KINDS[kind][1])):
        op, (args, grads) = sample.definition[0], sample.draw("meta")
        validate(op, args)
        assert op.classify(args) in op.classes
        assert sum(grad is not None for grad in grads) == (2 if op.name == "add_rms_norm" else 1)


def test_the_summary_is_against_each_row_s_fastest_peer():
    def row(**times):
        return {"results": {name: {"us": us} for name, us in times.items()}}

    rows = [row(jg=10, a=80, b=90), row(jg=20, a=30, b=10), row(jg=5), row()]
    line = drawn.summary({"kinds": {"mlp": {"seed": 7, "rows": rows}}}).splitlines()[-1]
    assert [cell.strip() for cell in line.split("|")[1:-1]] == ["mlp", "7", "2", "2.00x", "0.50x", "1", "a, b"]


def test_the_published_tables_are_those_of_the_stored_runs():
    kinds = {}
    for path in (ROOT / "bench/results").glob("*-drawn.json"):
        run = json.loads(path.read_text())
        assert path.with_suffix(".md").read_text() == drawn.markdown(run)
        kinds |= run["kinds"]
    assert drawn.summary({"kinds": kinds}) in (ROOT / "docs/performance.md").read_text()
