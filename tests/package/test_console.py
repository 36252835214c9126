"""Progress and tables."""

import pytest

from justgoal_kernels import console


def test_a_table_is_aligned_and_its_text_stays_text():
    text = console.table(["name", "why"], [["a|b\nc", "\x1b[2Jlong reason"], ["", "x"]])
    assert text.splitlines() == [
        "| name   | why |",
        "| ---    | --- |",
        "| a\\|b c | [2Jlong reason |",
        "|        | x |",
    ]


def test_progress_goes_to_standard_error_and_only_during_a_command(capsys):
    with console.showing_progress("%(message)s"):
        console.log.info("%s", "100%\r\x1b[2J\ndone")
    console.log.info("after")
    assert capsys.readouterr() == ("", "100% [2J done\n")


def test_a_bar_leaves_the_log_whole_and_floods_no_file(capsys):
    pytest.importorskip("tqdm")
    with console.showing_progress("%(message)s"), console.progress_bar("steps", 1000, "step", done=1) as bar:
        console.log.info("a line")
        for _ in range(999):
            bar.update()
    out, err = capsys.readouterr()
    assert out == "" and "\ra line\n" in err and "1000/1000" in err and err.count("steps:") <= 3
