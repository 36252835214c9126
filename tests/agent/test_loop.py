"""The model loop: the real SDK, over HTTP, against scripted replies."""

import json

import pytest
from justgoal_kernels.agent.authoring import loop, model, tools
from regeneration import DONE, IDLE, bench_fixture, hands_in, needs_sdk, write  # noqa: F401
from scripted import DROP, KEY, MODEL, PINGS, call, error, in_turn, reply, text, thinking

pytestmark = [pytest.mark.slow, needs_sdk]

TOUCH = call("shell", command="echo ran >> count")
WORKS_FOR_EVER = in_turn(reply(call("shell", command="true")))


def ending(bench):
    return bench.read("transcript.json")["ending"]


def test_requests_and_tools(bench):
    bench.server.script = [
        reply(thinking("signed"), text(""), call("write_file", path="a b/é.txt", content="one two two\n")),
        reply(
            call("edit_file", path="a b/é.txt", old="one", new="$1 `1`"),
            call("edit_file", path="a b/é.txt", old="two", new=""),
            call("edit_file", path="absent", old="a", new="b"),
            call("shell", command="cat a*/*; echo oops >&2; exit 3"),
            call("shell", command=["ls"]),
            call("shell", command="a\0b"),
            call("_bash", script="ls"),
            call("submit"),
        ),
        DONE,
        DONE,
    ]
    assert bench.run("--model", "asked-for", "--effort", "max") == IDLE
    first, *_, last = bench.server.requests
    assert (first["model"], first["stream"], first["output_config"]) == ("asked-for", True, {"effort": "max"})
    assert (first["thinking"]["type"], first["cache_control"]["type"]) == ("adaptive", "ephemeral")
    assert [set(tool) for tool in first["tools"]] == [{"name", "description", "input_schema"}] * 4
    assert first["messages"][0]["content"][0]["text"] == (bench.goal() / "workspace/BRIEF.md").read_text()
    assert last["messages"][1]["content"][0] == {"type": "thinking", "thinking": "Let me see.", "signature": "signed"}
    assert last["messages"][-1]["content"] == [{"type": "text", "text": loop.REMINDER}]
    for before, after in zip(bench.server.requests, bench.server.requests[1:], strict=False):
        assert after["messages"][: len(before["messages"])] == before["messages"]  # or the cache would miss
    expected = ["wrote", "wrote", "occurs 2 times", "No such file", "$1 `1` two two\noops\n\n[exit code 3]"]
    expected += ["needs a string for command", "could not start", "no tool '_bash'", "holds no .py file"]
    assert all(words in result for words, result in zip(expected, bench.server.results(), strict=True))
    assert (bench.read("spent.json")["tokens"], bench.read("spent.json")["turns"]) == (440, 4)
    assert f"Model: {MODEL}." in bench.report()
    assert not any(KEY.encode() in path.read_bytes() for path in bench.folder.rglob("*.json*"))


@pytest.mark.parametrize(
    ("accepted", "sent"),
    [
        (["disabled", "adaptive", None], {"type": "disabled"}),
        (["between_tools", "adaptive", None], {"type": "between_tools"}),
        ([None], None),
        (["adaptive", None], "nothing"),
    ],
)
def test_effort_none_turns_thinking_off_or_says_that_it_cannot(bench, capsys, accepted, sent):
    refusal = 400, error("invalid_request_error", "not supported for this model")
    bench.server.on_probe = lambda request: DONE if request.get("thinking", {}).get("type") in accepted else refusal
    bench.server.script = hands_in("SPEED = 2")
    code = bench.run("--effort", "none", "--base-url", bench.server.url + "/v1/")
    if sent == "nothing":
        assert (code, bench.server.requests) == (2, []) and "use --effort low" in capsys.readouterr().err
    else:
        assert code == 0 and "output_config" not in bench.server.requests[0]
        assert bench.server.requests[0].get("thinking") == sent


@pytest.mark.parametrize("options", [{}, {"command": "compare"}], ids=["regenerate", "compare"])
@pytest.mark.parametrize(
    "answer",
    [
        (401, error("authentication_error", "The cause")),
        (404, error("not_found_error", "The cause")),
        (400, error("invalid_request_error", "The cause")),
        (429, error("rate_limit_error", "The cause"), ("x-should-retry", "false")),
    ],
)
def test_a_bad_key_model_or_account_shows_before_any_work(bench, capsys, answer, options):
    bench.server.on_probe = in_turn(answer)
    assert bench.run(*["--command", "true"] * bool(options), **options) == 2
    assert "The cause" in capsys.readouterr().err
    assert len(bench.server.probes) == 1 and not bench.work.exists()


def test_the_probe_has_the_settings_of_the_run_and_outlasts_an_overload(bench, monkeypatch):
    monkeypatch.setattr(model, "PROBE_RETRIES", 0)
    bench.server.on_probe, bench.server.script = [(529, error("overloaded_error"))], hands_in("SPEED = 2")
    assert bench.run() == 0
    (probe,), first = bench.server.probes, bench.server.requests[0]
    assert {key for key in first if first[key] != probe.get(key)} == {"messages", "max_tokens"}


@pytest.mark.parametrize(
    ("odd", "kept"),
    [
        (reply(text("a\ud800b"), model="m\udfff"), ["a\ufffdb"]),
        (reply((text("")[0], text("\ud83d")[1] + text("\ude00")[1])), ["\U0001f600"]),
        (reply(thinking("signed")), []),
        (reply(text("So."), thinking("signed"), text(" "), stop="max_tokens"), ["So."]),
        (reply(({"type": "redacted_thinking", "data": "x"}, []), stop="pause_turn"), []),
    ],
    ids=["lone surrogate", "split pair", "thinking alone", "thinking last", "redacted"],
)
def test_no_reply_wedges_the_conversation(bench, odd, kept):
    bench.server.script = [odd, reply(write("SPEED = 2"), call("submit")), DONE]
    assert bench.run() == 0
    answers = [message for message in bench.server.requests[1]["messages"] if message["role"] == "assistant"]
    assert [block["text"] for message in answers for block in message["content"]] == kept
    assert bench.incumbent() and bench.read("transcript.json")["earlier"] == []


def test_a_saved_conversation_that_the_api_would_refuse_resumes(bench):
    bench.server.script = [reply(TOUCH), (401, error("authentication_error"))]
    assert bench.run() == 2
    saved = bench.read("transcript.json")
    blocks = [{"type": "text", "text": "\ud800"}, {"type": "thinking", "thinking": "", "signature": "signed"}]
    saved["messages"].append({"role": "assistant", "content": blocks})
    (bench.goal() / "transcript.json").write_text(json.dumps(saved))
    bench.server.script = [reply(write("SPEED = 2"), call("submit")), DONE]
    assert bench.run() == 0
    assert len(bench.server.requests[-1]["messages"]) == 7


def test_a_refused_conversation_starts_afresh_unless_the_account_is_at_fault(bench, capsys):
    refusal = 400, error("invalid_request_error", "You have reached your specified API usage limits")
    bench.server.on_probe, bench.server.script = [DONE, refusal, DONE, DONE], [reply(TOUCH), refusal]
    assert bench.run() == 2
    assert "usage limits" in capsys.readouterr().err and len(bench.read("transcript.json")["messages"]) == 3
    refusal = 400, error("invalid_request_error", "Invalid `signature` in `thinking` block")
    bench.server.script = [refusal, reply(write("SPEED = 2"), call("submit")), DONE]
    assert bench.run() == 0
    assert [len(request["messages"]) for request in bench.server.requests] == [1, 3, 3, 1, 3]


@pytest.mark.parametrize("refused", [1, 2])
def test_a_run_with_a_refused_goal_fails(bench, refused):
    works = [reply(write("SPEED = 2"), call("submit")), DONE]
    bench.server.script = [reply(stop="refusal")] * refused + works
    assert bench.run(classes=("narrow", "medium")) == 1
    assert bench.report().count("was given up") == refused and bool(bench.incumbent()) == (refused == 1)


def test_a_winner_is_promoted_though_an_error_then_stops_the_run(bench):
    bench.server.script = [reply(write("SPEED = 2"), call("submit")), (402, error("billing_error"))]
    assert bench.run() == 2
    assert "SPEED = 2" in bench.incumbent().path.read_text()
    bench.server.script = [reply(write("SPEED = 3"), call("submit")), DONE]
    assert bench.run() == 0
    assert "SPEED = 3" in bench.incumbent().path.read_text()


def test_passing_faults_are_retried_and_no_broken_reply_is_acted_on(bench, capsys):
    whole = reply(TOUCH)
    bench.server.script = [
        (400, error("api_error", "Try again"), ("x-should-retry", "true")),
        (429, error("rate_limit_error"), ("retry-after", "1.0")),
        [*whole[:-2], error("overloaded_error", "Overloaded in mid-stream")],
        [*whole[:-2], DROP],
        whole[:-1],
        [],
        whole[2:],
        reply(call("shell", raw='{"command": oops}')),
        reply(TOUCH, stop="schema_enforcement_failed"),
        whole,
    ]
    assert bench.run("--goal-turns", 1) == IDLE
    assert (bench.goal() / "workspace/count").read_text() == "ran\n"
    assert all(request == bench.server.requests[0] for request in bench.server.requests)
    assert bench.read("spent.json")["tokens"] == 3 * 101 + 3 * 110
    assert "trying again in 1 s" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ([(404, error("not_found_error", "model: typo"))], "(404): model: typo"),
        ([(429, error("rate_limit_error", "Capped"), ("x-should-retry", "false"))], "(429): Capped"),
        ([(429, error("rate_limit_error", "Capped", error_code="enforced_spend_limit_reached"))], "(429): Capped"),
        ([(500, error("api_error", "For good"), ("x-should-retry", "false"))], "(500): For good"),
        ([[error("billing_error", "No credit")]], "No credit"),
        ([(500, error("api_error", "Down"))] * (len(model.WAITS) + 1), "10 times in a row: Down"),
        (
            [(400, error("invalid_request_error", "prompt is too long"))],
            "even the brief: it does not fit the context window",
        ),
    ],
)
def test_a_lasting_fault_stops_the_run_with_its_cause_and_it_resumes(bench, capsys, answers, words):
    bench.server.script = [*answers, DONE, DONE]
    assert bench.run() == 2
    *_, line = capsys.readouterr().err.splitlines()
    assert words in line
    assert bench.run() == IDLE
    assert ending(bench) == "the model finished"


def test_a_refusal_is_shown_and_recorded_and_never_asked_again(bench, capsys):
    details = {"type": "refusal", "category": "frontier_llm", "explanation": "Not this\x1b[2J one."}
    bench.server.script = [reply(TOUCH, stop="refusal", details=details), DONE, DONE]
    assert bench.run(classes=("narrow", "medium")) == IDLE
    shown = f"{MODEL} refused (frontier_llm): Not this[2J one."
    assert f"[rms_norm-narrow] {shown}" in capsys.readouterr().err
    assert shown in bench.report()
    assert bench.read("transcript.json", "rms_norm-narrow")["replies"][0]["stop_details"] == details
    assert not (bench.goal("rms_norm-narrow") / "workspace/count").exists()
    assert ending(bench) == "the model finished"


def test_other_stop_reasons(bench):
    cut = call("write_file", raw='{"path": "count", "content": "half", "mo')
    bench.server.script = [
        reply(cut, stop="max_tokens"),
        reply(thinking(""), stop="max_tokens"),
        reply(text("One moment."), stop="pause_turn"),
        reply(TOUCH, stop="end_turn"),
        reply(stop="stop_sequence"),
        reply(TOUCH, stop="something_new"),
    ]
    assert bench.run() == IDLE
    assert bench.server.results() == ["Not run: the reply was cut short.", "[no output]"]
    assert bench.server.requests[3]["messages"][-1]["content"] == [{"type": "text", "text": "One moment."}]
    assert (bench.goal() / "workspace/count").read_text() == "ran\n"
    assert ending(bench).endswith("does not know: something_new")


def test_work_outlasts_the_context_window(bench):
    bench.server.script = [
        reply(TOUCH),
        reply(TOUCH, tokens=7000),
        reply(text("Tiles of 64 were best."), tokens=7100),
        reply(TOUCH),
        (400, error("invalid_request_error", "prompt is too long: 10001 tokens > 10000 maximum")),
        reply(TOUCH, stop="model_context_window_exceeded"),
        reply(write("SPEED = 2"), call("submit")),
        DONE,
    ]
    assert bench.run("--context", 10000) == 0
    requests = bench.server.requests
    assert [len(request["messages"]) for request in requests] == [1, 3, 5, 1, 3, 1, 1, 3]
    assert (requests[2]["tool_choice"], requests[2]["max_tokens"]) == ({"type": "none"}, 2500)
    opening = requests[-1]["messages"][0]["content"][0]["text"]
    assert opening.startswith("# Goal") and opening.endswith("Tiles of 64 were best.")
    assert len(bench.read("transcript.json")["earlier"]) == 3
    assert (bench.goal() / "workspace/count").read_text() == "ran\n" * 3
    assert bench.incumbent()


@pytest.mark.parametrize(("option", "value", "requests"), [("--goal-turns", 2, 2), ("--goal-tokens", 300, 3)])
def test_a_goal_stops_at_its_limit_and_what_it_wrote_is_judged(bench, option, value, requests):
    bench.server.script = in_turn(reply(write("SPEED = 2")))
    assert bench.run(option, value) == 0
    assert (len(bench.server.requests), ending(bench)) == (requests, f"reached {option}")
    shown = {"parent": "rms_norm/sm90/forward, rms_norm/sm90/backward", "start": "the op's present code"}
    assert bench.incumbent().evidence["origin"] == {"driver": "loop", "model": MODEL, "given": None, **shown}


@pytest.mark.parametrize(
    "answer",
    [
        reply(call("shell", command="sleep 60")),
        [DONE[0], PINGS],
        (429, error("rate_limit_error"), ("retry-after", "60")),
    ],
    ids=["command", "stream", "wait"],
)
def test_the_time_limit_cuts_into_anything(bench, answer):
    import anthropic  # noqa: F401  (or its import would use the time)

    bench.server.script = in_turn(answer)
    assert bench.run("--goal-minutes", 0.05) == IDLE
    assert (ending(bench), len(bench.server.requests)) == ("reached --goal-minutes", 1)
    assert bench.read("spent.json")["seconds"] < 4.9  # a read timeout after the last ping would give 5


def test_a_run_stops_at_its_limit_and_goes_on_under_a_higher_one(bench, capsys):
    bench.server.script, classes = WORKS_FOR_EVER, ("narrow", "medium", "wide")
    assert bench.run("--goal-turns", 2, "--run-turns", 3, classes=classes) == 1
    assert (len(bench.server.requests), ending(bench)) == (3, "reached --run-turns")
    assert "not begun" in bench.report()
    assert bench.run("--run-minutes", 1e-9, classes=classes) == bench.run("--run-tokens", 330, classes=classes) == 1
    assert not bench.read("../../run.json")["finished"]
    assert bench.run("--goal-turns", 2, "--run-turns", 9, classes=classes) == IDLE
    assert len(bench.server.requests) == 5 and bench.read("../../run.json")["finished"]


def test_a_command_has_caps_on_its_output_and_its_time(bench, monkeypatch):
    monkeypatch.setattr(tools, "MAX_SECONDS", 2)
    commands = ["seq 200000", "echo begun; sleep 60", "sleep 60 & echo left"]
    bench.server.script = [reply(*(call("shell", command=each) for each in commands)), DONE, DONE]
    assert bench.run() == IDLE
    long, slow, detached = bench.server.results()
    assert long.startswith("1\n2\n") and long.endswith("\n200000\n") and "[1272895 bytes left out]" in long
    assert (slow, detached) == ("begun\n\n[killed after 2 s]", "left\n")
