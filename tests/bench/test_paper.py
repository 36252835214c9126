"""The table of the paper's ten operators."""

import json

import torch
from support import ROOT

from bench import delta_rule, paper
from bench.paper_rows import OPERATORS
from justgoal_kernels.ops.recurrent.delta_gates import delta_gates
from justgoal_kernels.runtime.dispatch.routing import validate


def test_every_row_is_a_valid_call_that_a_kernel_takes():
    assert len(OPERATORS) == 10
    for operator in OPERATORS.values():
        for sample in (*operator.rows, *operator.extra_rows):
            op, args = sample.definition[0], sample._replace(spec="forward").inputs("meta")
            validate(op, args)
            assert op.classify(args) in op.classes and next(iter(operator.peers(sample))) == "jg"


def test_flashinfer_gets_our_gates_from_one_graph():
    logits = delta_rule._logits(delta_rule.ROWS["forward"][0].inputs("cpu"))
    decay, rate = torch.compile(delta_rule._decay_and_rate, backend="eager", fullgraph=True)(*logits[:4])
    log_decay, beta = delta_gates(*logits)
    torch.testing.assert_close(decay, log_decay[0].exp())
    torch.testing.assert_close(rate.to(beta.dtype), beta[0])


def test_means_leave_out_extra_rows_and_say_where_no_peer_ran():
    def row(ours, extra=False, **peers):
        return {"case": "c", "limit": 5.0, "us": {"jg": ours, **peers}, "failed": {}, "extra": extra}

    measured = {"mla-decode": [row(10, a=80, b=90), row(20, a=30, b=10), row(5), row(10, True, a=1)]}
    text = paper.summary({"operators": measured | {"gqa-decode": [row(10)]}})
    cells = {each[1]: each[2:-1] for each in ([cell.strip() for cell in line.split("|")] for line in text.splitlines())}
    assert cells["MLA decode"] == ["5.0 to 20.0", "a, b", "2.00x on 2 of 3 rows", "0.50x", "50%", "1.90x"]
    assert cells["GQA decode"] == ["10.0 to 10.0", "none ran", "", "", "50%", "1.41x"]
    assert cells["MLA prefill"][0] == "not measured"


def test_the_published_tables_are_those_of_the_stored_run():
    run = json.loads((ROOT / "bench/results/h200-paper.json").read_text())
    assert (ROOT / "bench/results/h200-paper.md").read_text() == paper.markdown(run)
    assert paper.summary(run) in (ROOT / "docs/performance.md").read_text()
