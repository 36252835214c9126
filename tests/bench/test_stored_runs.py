"""Where a benchmark's files go, and which run `--update` may add to."""

import json
import shutil

import pytest
from support import ROOT

from bench import paper, stored
from justgoal_kernels.runtime.errors import UsageError

PUBLISHED = ROOT / "bench/results/h200-paper.json"


@pytest.mark.parametrize(
    ("out", "stem"), [("run", "run"), ("run.json", "run"), ("torch2.11", "torch2.11"), ("torch2.14.json", "torch2.14")]
)
def test_a_dot_in_the_name_starts_no_suffix(tmp_path, out, stem):
    shutil.copy(PUBLISHED, tmp_path / f"{stem}.json")
    assert paper.main(["--report-only", "--out", str(tmp_path / out)]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {f"{stem}.json", f"{stem}.md"}


@pytest.mark.parametrize(("key", "title"), [("gpu", "GPU"), ("torch", "torch"), ("triton", "Triton")])
def test_an_update_is_refused_on_another_card_or_version(monkeypatch, key, title):
    machine = json.loads(PUBLISHED.read_text())["machine"] | {"date": "another day"}
    monkeypatch.setattr(stored, "new_run", lambda: {"machine": machine})
    assert stored.read_to_update(PUBLISHED, paper._Results)["operators"]
    machine[key] = "another"
    with pytest.raises(UsageError, match=f"measured with another {title}"):
        stored.read_to_update(PUBLISHED, paper._Results)
