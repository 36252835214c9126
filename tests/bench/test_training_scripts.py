"""The Trainer example and the benchmarks that train, on tiny models."""

import re
import runpy
import sys

import pytest
import torch
from families import build, transformers
from support import ROOT

from bench import (
    chart,
    decoding,
    models,
    perplexity,
    sft,
    sft_steps,
    soak,
    step_table,
    training,
    training_fp8,
    training_steps,
)


def test_the_finetune_example_lowers_the_loss_and_saves_a_model(tmp_path, monkeypatch, capsys):
    pytest.importorskip("accelerate")
    build("llama", vocab_size=384).save_pretrained(tmp_path / "base")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "base")
    monkeypatch.setattr(sys, "argv", ["finetune.py", f"--model={tmp_path}/base", f"--out={tmp_path}/out", "--steps=5"])
    runpy.run_path(str(ROOT / "examples/training/finetune.py"))
    before, after = re.search(r"loss: (\S+) before, (\S+) after", output := capsys.readouterr().out).groups()
    assert float(after) < float(before) and "linear_cross_entropy" in output
    assert type(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")) is transformers.LlamaForCausalLM


def test_the_trl_example_lowers_the_held_out_loss_and_saves_adapters(tmp_path, monkeypatch, capsys):
    pytest.importorskip("trl")
    build("llama", vocab_size=384, max_position_embeddings=512).save_pretrained(tmp_path / "base")
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "base")
    monkeypatch.setattr(sys, "argv", ["trl_lora.py", f"--model={tmp_path}/base", f"--out={tmp_path}/out", "--steps=3"])
    runpy.run_path(str(ROOT / "examples/training/trl_lora.py"))
    before, after = re.search(r"loss: (\S+) before, (\S+) after", output := capsys.readouterr().out).groups()
    assert float(after) < float(before) and "lora" in output
    assert (tmp_path / "out/adapter_model.safetensors").exists()


def test_contenders_under_trl_train_on_the_same_rows():
    pytest.importorskip("trl")
    row = models.tiny(sft.ROWS["llama-8b-qlora"])
    eager, ours = (sft_steps.measure(row, contender, "cpu", 1) for contender in ("eager", "jg"))
    assert ours["mean_loss"] == pytest.approx(eager["mean_loss"], rel=1e-3) and len(ours["rounds_ms"]) == 3


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5", "qwen3-moe", "gpt-oss", "llama-1b-padded"])
def test_contenders_train_the_same_model(name):
    row = models.tiny(training.ROWS[name])
    eager, ours = (training_steps.measure(row, contender, "cpu", 1) for contender in ("eager", "jg"))
    assert ours["first_loss"] == pytest.approx(eager["first_loss"], rel=1e-3)
    assert ours["last_loss"] < ours["first_loss"]


def test_the_compiled_hybrid_leaves_the_delta_rule_to_its_library(monkeypatch):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as family

    traced = []

    def rule(query, key, value, **_):
        traced.append(torch.compiler.is_compiling())
        return value, None

    monkeypatch.setattr(family, "torch_chunk_gated_delta_rule", rule)
    model = models.model_of(models.tiny(training.ROWS["qwen3.5"]), "compile", "cpu")
    torch.compile(model.model.layers[0].linear_attn, backend="eager")(torch.randn(1, 8, 64, dtype=torch.bfloat16))
    assert traced == [False]


@pytest.mark.parametrize(
    ("name", "millions"), [("qwen3", 596), ("llama-1b", 1236), ("gemma3", 1000), ("llama-8b", 2796), ("qwen3.5", 752)]
)
def test_the_rows_have_the_real_models_sizes(name, millions):
    assert round(models.model_of(training.ROWS[name], "eager", "meta").num_parameters() / 1e6) == millions


@pytest.mark.parametrize(("name", "layers", "billions"), [("qwen3-moe", 48, 30.5), ("gpt-oss", 24, 20.9)])
def test_the_rows_with_experts_are_parts_of_the_real_models(name, layers, billions):
    row = training.ROWS[name]
    model = models.model_of(row._replace(sizes=(layers, *row.sizes[1:])), "eager", "meta")
    assert round(model.num_parameters() / 1e9, 1) == billions


def test_the_table_has_ratios_their_mean_and_failures():
    def row(title, compiled, batch=2):
        results = {"compile": {"ms": compiled}, "jg": {"ms": 10.0, "peak_gib": 3.0, "working_gib": 1.0}}
        return {"title": title, "batch": batch, "length": 4096, "results": results, "failed": {"liger": "missing"}}

    rows = {"a": row("A", 10.0), "b": row("B", 40.0), "short": row("Short", 90.0, batch=1)}
    rows["b"]["results"]["jg"]["first_step_s"] = 8.0
    table = step_table.markdown(
        training.TABLE, {"machine": {"gpu": "H100", "torch": "2", "transformers": "5"}, "rows": rows}
    )
    table = re.sub(" +", " ", table)
    assert "| B | failed | **40.0** | **10.0** (3.0, 1.0) | | 4.00x |" in table
    assert "| --- |\n| B | | | 8.0 |\n\n" in table
    assert re.search(r"geometric mean of the 2 dense rows.* 2\.00x \|", table) and "liger failed on A: missing" in table


def test_an_update_takes_only_a_run_of_the_same_machine_and_models():
    path = ROOT / "bench/results/h200-training.json"
    run, row = step_table.read(path), training.ROWS["qwen3"]
    assert step_table._earlier(path, run["machine"], {"qwen3": row}) == run
    with pytest.raises(ValueError, match="another GPU"):
        step_table._earlier(path, run["machine"] | {"gpu": "A100"}, {})
    with pytest.raises(ValueError, match="another model"):
        step_table._earlier(path, run["machine"], {"qwen3": models.tiny(row)})


@pytest.mark.parametrize(
    ("name", "module"), [("training", training), ("trl", sft), ("finetuning", training), ("fp8-steps", training_fp8)]
)
def test_the_published_tables_are_those_of_the_stored_runs(name, module):
    path = ROOT / f"bench/results/h200-{name}.json"
    assert path.with_suffix(".md").read_text() == step_table.markdown(module.TABLE, step_table.read(path))


def test_the_chart_is_drawn_from_the_stored_runs_and_names_a_missing_row(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    trl, fp8 = (str(ROOT / f"bench/results/h200-{name}.json") for name in ("trl", "fp8-steps"))
    assert chart.main([trl, fp8, "--out", str(tmp_path / "steps.png")]) == 0
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")
    assert chart.main([trl, trl]) == 2 and "no time for the row llama-8b" in capsys.readouterr().err


def test_a_soak_follows_the_unpatched_run_and_names_each_drift(monkeypatch):
    monkeypatch.setattr(soak, "WINDOWS", 2)
    row = models.tiny(training.ROWS["qwen3"])
    assert len({each["input_ids"].shape for each in soak.batches(row, 6, "cpu")}) > 3
    run = {name: soak.train(row, name, "cpu", 6) for name in ("jg", "eager")}
    assert run["jg"][1]["loss"] < run["jg"][0]["loss"] and soak.faults(run) == []
    run["jg"][1] |= {"loss": float("nan"), "binaries": 2, "host_mib": run["jg"][0]["host_mib"] + 50, "device_mib": 3}
    run["jg"][1]["captures"] = 1
    assert [re.sub(", and .*", "", fault) for fault in soak.faults(run)] == [
        "the loss of window 2 is nan",
        "2 more binaries ran after the warm-up",
        "graphs were captured 1 more times for sizes that had been seen",
        "the host's memory grew by 50 MiB in the second half",
        "the device's memory grew by 3 MiB in the second half",
    ]


def test_the_decoding_benchmark_has_its_contenders_take_turns(monkeypatch, capsys, tmp_path):
    generate, patched = transformers.GenerationMixin.generate, []

    def spy(model, *args, **options):
        patched.append(type(model) is not transformers.GPT2LMHeadModel)
        return generate(model, *args, **options)

    monkeypatch.setattr(transformers.GenerationMixin, "generate", spy)
    sizes = ["--prompts", "2", "--tokens", "3", "--rounds", "1"]
    assert decoding.main(["--tiny", "--rows", "gpt2", *sizes, "--out", str(tmp_path / "run")]) == 0
    assert patched == [False, True, True, False, True, True]
    assert re.search(r"\| GPT-2 \(tiny\).* \| 2 x 3 +(\| [\d.]+ +){4}\| [\d.]+x", capsys.readouterr().out)
    assert "GPT-2 (tiny)" in (tmp_path / "run.json").read_text() and (tmp_path / "run.md").exists()


def test_the_fp8_contender_and_soak_round_otherwise_and_still_learn(monkeypatch):
    monkeypatch.setattr(soak, "WINDOWS", 2)
    monkeypatch.setattr("justgoal_kernels.integrations.patch.fp8.settings.MIN_SIZE", 0)
    row = models.tiny(training_fp8.TABLE.rows["llama-1b"])
    steps = [training_steps.measure(row, contender, "cpu", 1)["last_loss"] for contender in ("jg", "jg-fp8")]
    windows = [soak.train(row, "jg", "cpu", 2, precision)[1]["loss"] for precision in (None, "fp8")]
    assert all(wide != narrow and narrow == pytest.approx(wide, rel=0.01) for wide, narrow in (steps, windows))


def test_perplexity_is_measured_with_and_without_fp8(tmp_path, capsys):
    build("llama", vocab_size=384).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    assert perplexity.main([f"--model={tmp_path}", "--rows=2", "--length=16"]) == 0
    wide, narrow = map(
        float, re.search(r"(\S+) unpatched, and (\S+) with 14 layers in FP8", capsys.readouterr().out).groups()
    )
    assert wide != narrow and narrow == pytest.approx(wide, rel=0.03)
