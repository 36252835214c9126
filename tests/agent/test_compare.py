"""`jg-agent compare`, and what a release report makes of it."""

import math

import pytest
from justgoal_kernels.agent.release.compare import ratio_of
from regeneration import DONE, IDLE, bench_fixture, hands_in_from_scratch, needs_sdk  # noqa: F401
from scripted import MODEL, in_turn, reply, text

pytestmark = pytest.mark.slow


def test_the_interval_is_students_on_the_logarithms():
    speeds = {
        "control": {"a": [1.0, 2.0, 4.0]},
        "variant": {"a": [math.exp(0.1), 2 * math.exp(0.2), 4 * math.exp(0.3)]},
    }
    margin = 4.303 * 0.1 / math.sqrt(3)
    assert ratio_of(speeds) == pytest.approx([math.exp(0.2), math.exp(0.2 - margin), math.exp(0.2 + margin)])


@pytest.mark.parametrize(("control", "ratio"), [(2.0, 0.5), (0.5, 1.0)])
def test_failing_never_pays(control, ratio):
    assert ratio_of({"control": {"a": [control] * 2}, "variant": {"a": [None] * 2}})[0] == pytest.approx(ratio)


@needs_sdk
def test_a_comparison_is_recorded_and_release_reports_follow_it(bench):
    notes, tool = bench.folder / "notes.md", bench.folder / "occupancy"
    notes.write_text("Use wide loads.\n", encoding="utf-8-sig", newline="\r\n")
    tool.write_text("#!/bin/sh\necho 75%\n")
    tool.chmod(0o755)
    variant, speeds = ["--notes", notes, "--tool", tool], iter([1.9, 2.0, 2.1])

    def script(request):
        brief, opening = request["messages"][0]["content"][0]["text"], len(request["messages"]) == 1
        helped = brief.endswith("`occupancy`.\n\n## Notes\n\nUse wide loads.\n")
        return hands_in_from_scratch(f"SPEED = {next(speeds) if helped and opening else 1}")(request)

    bench.server.script = script
    assert bench.run(*variant, "--repeats", 3, command="compare") == 0
    assert "| forward | 2.00 2.00 2.00 | 3.80 4.00 4.20 |" in bench.report()
    assert "| backward | failed failed failed | failed failed failed |" in bench.report()
    assert "1.414x, 95% interval 1.328 to 1.504. The variant wins" in bench.report()
    assert "| variant | 6 turns, 660 tokens" in bench.report() and "| 3x the model finished |" in bench.report()
    assert [record["answered"] for record in bench.records("comparison")] == [[MODEL]]
    assert bench.records("verdict") == [] and bench.incumbent() is None
    assert not list(bench.work.glob("*/goals/*/workspace/start"))

    bench.server.script = in_turn(DONE)
    assert bench.run(*variant) == IDLE
    assert "The model is that of the last comparison" in bench.report() and "has won its last" in bench.report()
    bench.server.script = in_turn(reply(text("Done."), model="scripted-model-2"))
    assert bench.run(*variant) == IDLE
    assert f"The model has changed since the last comparison ({MODEL}, " in bench.report()
    assert "has not won a comparison with this model" in bench.report()

    assert bench.run("--tool", tool, "--command", "occupancy", classes=["wide"]) == IDLE
    assert (bench.goal("rms_norm-wide") / "command.log").read_text() == "75%\n"


@needs_sdk
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name the variant"),
        (["--command", "true", "--repeats", 1], "--repeats of 2 or more"),
        (["--command", "true", "--repeats", 2], "no kernel passed in either arm"),
    ],
)
def test_a_comparison_that_can_show_nothing_says_so(bench, capsys, arguments, words):
    bench.server.script = in_turn(DONE)
    assert bench.run(*arguments, command="compare") == 2
    assert words in capsys.readouterr().err
