"""The table of times while some SMs are held."""

import json

from support import ROOT

from bench import held
from justgoal_kernels.runtime.specs.definition import OPS


def test_each_timed_call_gets_the_kernel_that_the_card_prefers():
    for arch, folder in (("sm90", "sm90"), ("sm80", "portable")):
        calls = [(kernel.label, sample.spec) for kernel, sample in held.timed_calls([OPS["gated_mlp"]], arch)]
        assert calls == [(f"gated_mlp/{folder}/{spec}", spec) for spec in ("forward", "backward") for _ in range(2)]


def test_only_a_ratio_that_breaks_the_limit_is_bold():
    rows = [{"us": 1000.0, "held": 1.5}, {"us": 100.0, "held": 1.6}, {"failed": "no memory"}]
    run = {"machine": {"gpu": "H100", "torch": "2"}, "held_sms": 16}
    text = held.markdown(run | {"rows": [{"kernel": "k", "case": "c", **row} for row in rows]})
    cells = [[cell.strip() for cell in line.split("|")[3:6]] for line in text.splitlines()[-3:]]
    assert cells == [["1,000", "1,500", "**1.50**"], ["100", "160", "1.60"], ["failed", "", ""]]


def test_the_published_table_is_that_of_the_stored_run():
    path = ROOT / "bench/results/h200-held.json"
    assert path.with_suffix(".md").read_text() == held.markdown(json.loads(path.read_text()))
