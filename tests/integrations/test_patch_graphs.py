"""A model whose layers are replayed computes what the patched model does without that, whatever its user does.

On a GPU the graphs are real, and the models in bfloat16. On a CPU they are recorded ops.
"""

import copy
import gc
import pickle
import threading
import weakref
from unittest import mock

import pytest
import torch
from families import HYBRIDS, batch, build, step
from replaying import (
    CHANGES,
    DTYPE,
    LAYERS,
    ON,
    ON_GPU,
    WIDTH,
    assert_same,
    assert_same_steps,
    counting,
    gradients,
    inputs,
    pair,
    reason,
    replays,
)
from support import python
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import justgoal_kernels as jg
from justgoal_kernels.integrations.graphs import ambient, capture, estimate, layer, sizes, stacks
from justgoal_kernels.integrations.transformers import masks
from justgoal_kernels.runtime.plans.target import TARGETS

EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16 * (8 if ON_GPU else 1)}


@pytest.fixture(autouse=True)
def counts(monkeypatch, settings):
    return counting(monkeypatch, settings)


def checkpointed(reentrant=False):
    return lambda model: model.gradient_checkpointing_enable({"use_reentrant": reentrant}) or model


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(3)
    options = {"target_modules": "all-linear", "init_lora_weights": False, "lora_alpha": 4, "r": 8} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gpt2"])
def test_every_kind_of_batch_at_changing_lengths(counts, family):
    graphed, plain, report = pair(family, **{"n_positions": 30} if family == "gpt2" else {})
    for layout in ("plain", "right", "left", "holes", "packed"):
        for length in (27, 21, 27) if ON_GPU or family == "qwen3" else (27,):
            with replays(counts):
                assert_same_steps(graphed, plain, inputs(layout, length, seed=length + counts.forward))
    assert report.swapped["graphs"] and not report.bypassed


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "changes"), [("qwen3_moe", EXPERTS), ("gpt_oss", {}), ("qwen3_5_text", HYBRIDS["qwen3_5_text"])]
)
def test_experts_and_hybrids(counts, family, changes):
    models = [build(family, width=WIDTH, **changes).to(ON, DTYPE) for _ in range(2)]
    report, _ = (jg.patch(model, graphs=forced) for model, forced in zip(models, (True, False), strict=True))
    assert_same_steps(*models, inputs())
    assert_same_steps(
        *models, *(inputs(layout, 27, seed) for layout in ("plain", "right", "packed") for seed in (1, 2))
    )
    assert counts.backward == 6 * LAYERS, report


def test_lengths_share_a_size_and_a_longer_one_serves_until_a_capture_pays(counts, monkeypatch):
    monkeypatch.setattr(estimate, "host_share", lambda *_: 1.4)
    graphed, plain, _ = pair()
    for length, captures in ((17, 1), (24, 0), (30, 1), (9, 0), (10, 1), (20, 0), (25, 0), (7, 1)):
        with replays(counts, captures=captures):
            assert_same_steps(graphed, plain, inputs(length=length, seed=length))


def test_a_deterministic_run_does_not_depend_on_earlier_lengths(monkeypatch):
    (lengths := sizes.Lengths()).captured.add(640)
    assert lengths.choose(512, 4) == 640
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert lengths.choose(512, 4) == 512


@pytest.mark.parametrize(
    ("weights", "tokens", "pays"), [(16e6, 1024, True), (16e6, 16384, False), (218e6, 8192, False)]
)
def test_the_estimate_tells_small_steps_from_large_ones(monkeypatch, weights, tokens, pays):
    monkeypatch.setattr(estimate, "target_of", lambda device: TARGETS["sm90"])
    own = build("qwen3", width=32).model.layers[0]
    assert estimate.work_of(own, None) == (count := sum(p.numel() for p in own.parameters()), count, True, True)
    work = estimate.Work(int(weights), int(weights), in_float32=False, trained=True)
    assert (estimate.host_share(own, work, torch.device("cpu"), tokens, 2**20) > 1) == pays


def test_graphs_follow_the_latest_steps_and_not_one_odd_batch():
    trend = estimate.Trend()
    assert [trend.pays(share) for share in (1.1, 1.6, 1.0, 4, 4, 1.2, 0.55, 0.3)] == [0, 0, 0, 0, 1, 1, 0, 0]


def test_there_are_few_sizes_and_little_is_added(monkeypatch):
    monkeypatch.undo()
    for rows in (1, 3, 8, 500):
        rounded = {length: sizes.rounded_length(rows, length) for length in range(1, 8193)}
        assert len(set(rounded.values())) <= (16 if rows == 1 else 48)
        assert all(n <= size <= max(1.25 * n, n + 512 / rows) for n, size in rounded.items())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(counts, reentrant):
    graphed, plain, _ = pair(change=checkpointed(reentrant))
    with replays(counts, 2, 2):
        assert_same_steps(graphed, plain, inputs("right"), inputs("right", seed=2))


def test_float32_weights_under_autocast_are_cast_anew_in_each_step(counts):
    def run(model, each):
        with torch.autocast(ON, torch.bfloat16):
            found = step(model, each)
        for parameter in model.parameters():
            parameter.data.mul_(0.8)
        return found

    graphed, plain, _ = pair(dtype=torch.float32)
    run(graphed, inputs()), run(plain, inputs())
    with replays(counts, 2, 2), mock.patch.object(layer, "_copies", wraps=layer._copies) as copies:
        assert_same_steps(graphed, plain, inputs(), inputs(), run=run)
    tensors, casts = copies.call_args_list[0].args  # the seven weights' gradients leave the pool in bfloat16
    assert [tensors[place].dtype for place in casts] == [torch.bfloat16] * 7


def test_gradients_accumulate_and_their_hooks_run_once(counts):
    def run(model, _):
        seen, weight = [], model.model.layers[0].mlp.up_proj.weight
        model.zero_grad()
        with weight.register_hook(lambda grad: seen.append(1) or 2 * grad):
            for length in (24, 30, 24):
                model(**inputs(length=length, seed=len(seen))).loss.backward()
        assert len(seen) == 3
        return gradients(model)

    graphed, plain, _ = pair()
    with replays(counts, 3, 3):
        assert_same_steps(graphed, plain, run=run)


@pytest.mark.parametrize("second_length", [24, 30])
def test_two_forwards_before_a_backward_and_two_backwards(counts, second_length):
    def run(model, _):
        model.zero_grad()
        first, second = (model(**inputs("packed", n, seed)).loss for seed, n in enumerate((24, second_length)))
        first.backward(retain_graph=True)
        (first * second).backward()
        return gradients(model)

    graphed, plain, _ = pair(change=checkpointed() if second_length == 30 else lambda model: model)
    with replays(counts, 2, 3):
        assert_same_steps(graphed, plain, run=run)


def test_a_second_derivative(counts):
    def run(model, each):
        model.zero_grad()
        weights = list(model.model.layers.parameters())
        found = torch.autograd.grad(model(**each).loss, weights, create_graph=True)
        sum(grad.float().square().sum() for grad in found).backward()
        return gradients(model)

    graphed, plain, _ = pair(dtype=torch.float32)
    with sdpa_kernel(SDPBackend.MATH):  # the only one with a second derivative
        assert_same_steps(graphed, plain, run=run)
    assert counts.forward == LAYERS


def test_a_backward_that_runs_the_layers_again_finds_them_as_its_forward_did(counts):
    def run(model, each):
        fast = {name: 0.9 * parameter for name, parameter in model.named_parameters()}  # as in meta-learning
        loss = sum(torch.func.functional_call(model, fast, (), each).loss for _ in range(2))
        before, attention = list(model.parameters()), model.model.layers[0].self_attn
        attention.scaling, hook = 0.01, attention.register_forward_hook(lambda *_: 1 / 0)
        jg.unpatch(model.eval())
        found = torch.autograd.grad(loss, list(fast.values()), create_graph=True)
        assert list(map(id, model.parameters())) == list(map(id, before)) and not attention.training
        assert attention.scaling == 0.01 and hook.id in attention._forward_hooks and "_jg_patch" not in vars(attention)
        return {name: grad.detach() for name, grad in zip(fast, found, strict=True)}

    graphed, plain, _ = pair(dtype=torch.float32)
    with replays(counts, 1, 0):
        assert_same_steps(graphed, plain, run=run)


def test_what_the_user_keeps_stays_as_it_was_and_holds_no_graph(counts):
    graphed, plain, report = pair()
    kept = graphed.model(inputs()["input_ids"], use_cache=False).last_hidden_state
    kept.sum().backward()
    first = [kept, *(p.grad for p in graphed.model.parameters())]
    copies = [each.clone() for each in first]
    with replays(counts):
        assert_same_steps(graphed, plain, inputs(seed=2))
    assert all(map(torch.equal, first, copies))
    with replays(counts, 0, 0):
        found, truth = (model(**inputs(), output_hidden_states=True).hidden_states for model in (graphed, plain))
    assert all(map(torch.equal, found, truth)) and "hidden states" in reason(report)
    assert_same_steps(graphed, plain, inputs(), inputs())
    assert report.swapped["graphs"]

    pools = [weakref.ref(each) for each in gc.get_objects() if type(each) is stacks.Arena]
    alive = sum(each() is not None for each in pools)
    jg.unpatch(graphed)
    assert sum(each() is not None for each in pools) == alive - 1


def test_hooks_added_later_run(counts):
    graphed, plain, report = pair()
    assert_same_steps(graphed, plain)
    hooks = [model.model.layers[1].mlp.register_forward_hook(lambda m, a, out: 2 * out) for model in (graphed, plain)]
    with replays(counts, 0, 0):
        assert_same_steps(graphed, plain, inputs(), inputs())
    assert "layers.1.mlp: it has hooks" in reason(report)
    for hook in hooks:
        hook.remove()
    with replays(counts, captures=0):
        assert_same_steps(graphed, plain)
    with nn.modules.module.register_module_forward_hook(lambda *_: None), replays(counts, 0, 0):
        assert_same_steps(graphed, plain)


def test_changes_to_the_model_are_seen(counts):
    graphed, plain, report = pair()
    assert_same_steps(graphed, plain)
    for name, change in CHANGES.items():
        change(graphed), change(plain)
        assert_same_steps(graphed, plain)
        before = counts.backward
        assert_same_steps(graphed, plain)
        assert counts.backward > before, (name, report)


def test_weights_that_change_before_the_backward(counts):
    def run(model, each):
        model.zero_grad()
        loss, weight = model(**each).loss, model.model.layers[1].mlp.up_proj.weight
        weight.data = weight.data.clone()
        loss.backward()
        return gradients(model)

    graphed, plain, _ = pair()
    loss = graphed(**inputs()).loss
    with torch.no_grad():
        graphed.model.layers[0].mlp.up_proj.weight.add_(0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with replays(counts, 1, 0):
        assert_same_steps(graphed, plain, run=run)


def test_adapters_switched_off_exchanged_and_merged(counts):
    def with_reference(model, each):
        model.zero_grad()
        loss = model(**each).loss
        with torch.no_grad(), model.disable_adapter():
            reference = model(**each).loss
        (loss * reference).backward()
        return gradients(model) | {"reference": reference}

    graphed, plain, _ = pair(change=lambda model: checkpointed()(adapted(model)))
    assert_same_steps(graphed, plain, inputs("right"), run=with_reference)
    assert_same_steps(graphed, plain, inputs("right"), run=with_reference)
    with replays(counts, 2, 1, captures=0):
        assert_same_steps(graphed, plain, inputs("right", seed=2), run=with_reference)
    for model in (graphed, plain):
        torch.manual_seed(5)
        model.add_adapter("other", model.peft_config["default"])
        model.set_adapter("other")
    with replays(counts):
        assert_same_steps(graphed, plain, inputs(), inputs())
    graphed, plain = (model.merge_and_unload().requires_grad_() for model in (graphed, plain))
    with replays(counts):
        assert_same_steps(graphed, plain, inputs(), inputs())


@pytest.mark.parametrize("where", ["attention", "adapters"])
def test_dropout_draws_what_it_would_have(counts, where):
    def seeded(model, each):
        torch.manual_seed(7)
        return step(model, each)

    dropping = (
        {"attention_dropout": 0.3} if where == "attention" else {"change": lambda m: adapted(m, lora_dropout=0.3)}
    )
    graphed, plain, report = pair(**dropping)
    with replays(counts, 0, 0):
        assert_same_steps(graphed, plain, inputs(), inputs(length=21), run=seeded)
    assert "random numbers" in reason(report)


def test_training_evaluation_and_generation_in_turn(counts):
    def evaluate(model, each):
        with torch.inference_mode():
            output = model.eval()(**each)
            return {"loss": output.loss.clone(), "logits": output.logits.clone()}

    graphed, plain, _ = pair()
    for turn in range(3):
        with replays(counts, 1 + (turn > 0), 1, captures=(1, 1, 0)[turn]):
            assert_same_steps(graphed.train(), plain.train(), inputs(seed=turn))
            assert_same_steps(graphed, plain, inputs(length=21, seed=turn), run=evaluate)
        prompt = inputs()["input_ids"][:1]
        assert torch.equal(*(model.generate(prompt, max_new_tokens=1, do_sample=False) for model in (graphed, plain)))


@pytest.mark.parametrize("fails_at", [1, 2, 3])
def test_running_out_of_memory_in_a_capture(counts, monkeypatch, fails_at):
    graphed, plain, report = pair()
    calls, capture_of = [], capture.Pool.capture

    def failing(pool, function):
        def body():
            result = function()
            if len(calls) == fails_at:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return result

        calls.append(None)
        return capture_of(pool, body)

    monkeypatch.setattr(capture.Pool, "capture", failing)
    assert_same_steps(graphed, plain)
    assert "memory" in reason(report)
    with replays(counts):
        assert_same_steps(graphed, plain, inputs(), inputs())


def test_by_default_graphs_give_their_memory_up_for_good_once_it_has_run_out(counts, monkeypatch):
    monkeypatch.setattr(estimate, "host_share", lambda *_: 2.0)
    graphed, plain, _ = pair()
    report = jg.patch(graphed)
    with replays(counts):
        assert_same_steps(graphed, plain, inputs(), inputs())
    if ON_GPU:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**40, device=ON)
    else:
        monkeypatch.setattr(ambient, "shortages", lambda: 1)
    with replays(counts, 0, 0):
        assert_same_steps(graphed, plain, inputs(), inputs())
    assert "memory has run out" in reason(report)


def test_whatever_has_to_see_the_ops_sees_them(counts):
    graphed, plain, report = pair()
    assert_same_steps(graphed, plain)
    contexts = {
        "saved-tensor hooks": torch.autograd.graph.save_on_cpu,
        "anomaly": lambda: torch.autograd.set_detect_anomaly(True),
        "dispatch mode": lambda: FlopCounterMode(display=False),
    }
    for words, context in contexts.items():
        with context(), replays(counts, 0, 0):
            assert_same_steps(graphed, plain)
        assert words in reason(report)


def test_a_function_that_is_replaced_later_runs(counts, monkeypatch):
    graphed, plain, report = pair()
    assert_same_steps(graphed, plain, inputs("right"))
    monkeypatch.setattr(nn.functional, "silu", torch.tanh)
    with replays(counts, 0, 0):
        assert_same_steps(graphed, plain, inputs("right"), inputs())
    assert "another library" in reason(report)


@pytest.mark.parametrize("layout", ["plain", "right"])
def test_so_does_one_of_torchs_in_the_place_of_another_where_nothing_is_fused(counts, monkeypatch, layout):
    graphed, plain, _ = pair()
    jg.patch(graphed, graphs=True, skip="mlp"), jg.patch(plain, graphs=False, skip="mlp")
    with replays(counts):
        assert_same_steps(graphed, plain, inputs(layout), inputs(layout))
    with monkeypatch.context() as changes, replays(counts, 0, 0):
        changes.setattr(nn.functional, "silu", nn.functional.relu)
        assert_same_steps(graphed, plain, inputs(layout))
    with replays(counts, captures=0):
        assert_same_steps(graphed, plain, inputs(layout))


def test_a_function_that_is_set_on_a_module_runs_at_each_step(counts):
    graphed, plain, report = pair()
    for model in (graphed, plain):
        del model.model.layers[0].mlp.act_fn
        model.model.layers[0].mlp.act_fn = lambda x: torch.relu(x) * slope
    with replays(counts, 0, 0):
        for slope in (1, 2, 3):  # noqa: B007
            assert_same_steps(graphed, plain)
    assert reason(report) == "layers.0.mlp: its act_fn is a function that is not known"


def test_a_cache_that_adapters_keep_is_neither_filled_in_a_graph_nor_read_once_it_is_off(counts):
    @torch.no_grad()
    def evaluate(model, each):
        return {"logits": model.eval()(**each).logits.clone()}

    caching = pytest.importorskip("peft.helpers").DoraCaching
    graphed, plain, report = pair(change=lambda model: adapted(model, use_dora=True, target_modules=["v_proj"]))
    assert_same_steps(graphed, plain, run=evaluate)
    with caching():
        assert_same_steps(graphed, plain, run=evaluate)
        assert "change their own attributes" in reason(report)
        with replays(counts, 1, 0):
            assert_same_steps(graphed, plain, inputs(), inputs(), run=evaluate)
    for name, parameter in (*graphed.named_parameters(), *plain.named_parameters()):
        parameter.data.mul_(2 if "lora_B" in name else 1)
    assert_same_steps(graphed, plain, run=evaluate)


def test_a_model_that_keeps_changing_is_soon_left_alone(counts, monkeypatch):
    graphed, plain, report = pair()
    monkeypatch.setattr(stacks, "_PATIENCE", 2)
    with replays(counts, 0, 0):
        for scaling in (0.1, 0.2):
            for model in (graphed, plain):
                model.model.layers[0].self_attn.scaling = scaling
            assert_same_steps(graphed, plain)
    assert "change from step to step" in reason(report)


def test_copies_keep_the_option_and_get_graphs_of_their_own(counts):
    graphed, plain, _ = pair()
    assert_same_steps(graphed, plain)
    for duplicate in (copy.deepcopy(graphed), pickle.loads(pickle.dumps(graphed))):
        with replays(counts, captures=1):
            assert_same_steps(duplicate, copy.deepcopy(plain), inputs(), inputs())


def test_threads_take_turns(counts):
    graphed, plain, _ = pair()
    weights, found = [list(model.parameters()) for model in (graphed, plain)], {}

    def work(seed):
        found[seed] = [torch.autograd.grad(graphed(**inputs(seed=seed)).loss, weights[0]) for _ in range(3)][-1]

    step(graphed, inputs())
    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(2)]
    with replays(counts, 6, 6):
        for act in (threading.Thread.start, threading.Thread.join):
            list(map(act, threads))
    for seed in range(2):
        truth = torch.autograd.grad(plain(**inputs(seed=seed)).loss, weights[1])
        assert_same(dict(enumerate(found[seed])), dict(enumerate(truth)))


@pytest.mark.parametrize("first", ["capture", "other thread"])
def test_no_thread_trains_the_aliases_of_a_capture(counts, monkeypatch, first):
    (graphed, plain, _), found = pair(), []
    inside, capturing = threading.Event(), threading.Event()
    capture_of, causal_mask = capture.Pool.capture, masks._causal_mask

    def unreplayed(model):
        loss = model(**inputs() | {"use_cache": True}).loss
        found.append(dict(enumerate(torch.autograd.grad(loss, list(model.parameters())))))

    def paused_mask(*args):
        if threading.current_thread() is other and first == "other thread":
            inside.set()
            capturing.wait(60)
        return causal_mask(*args)

    def paused_capture(*args):
        if not capturing.is_set():
            capturing.set()
            if first == "capture":
                other.start()
            other.join(0.3)
        return capture_of(*args)

    other = threading.Thread(target=unreplayed, args=(graphed,))
    monkeypatch.setattr(masks, "_causal_mask", paused_mask)
    monkeypatch.setattr(capture.Pool, "capture", paused_capture)
    if first == "other thread":
        other.start()
        inside.wait(60)
    with replays(counts, *[first == "capture"] * 2):
        assert_same_steps(graphed, plain)
    capturing.set()
    other.join()
    unreplayed(plain)
    assert_same(*found)
    with replays(counts):
        assert_same_steps(graphed, plain)


def test_the_option_is_checked_and_a_cpu_is_named(monkeypatch):
    monkeypatch.undo()
    model = build("llama", "sdpa", width=32)
    with pytest.raises(TypeError, match="graphs must be None, True or False, not 'on'"):
        jg.patch(model, graphs="on")
    report = jg.patch(model, graphs=True)
    step(model, batch())
    assert "NVIDIA GPU" in reason(report)


@pytest.mark.gpu
def test_inside_a_graph_of_the_user_or_on_another_stream(counts):
    graphed, plain, report = pair()
    assert_same_steps(graphed, plain)
    each, graph, side = inputs(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with replays(counts, 0, 0), torch.no_grad():
        with torch.cuda.stream(side):
            graphed(**each)
        with torch.cuda.graph(graph):
            loss = graphed(**each).loss
        graph.replay()
        torch.testing.assert_close(loss, plain(**each).loss, rtol=1e-2, atol=0)
    assert "another graph" in reason(report)
    del graph
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile's graphs do
    torch.cuda.empty_cache()
    with replays(counts, captures=0):
        assert_same_steps(graphed, plain)


def test_under_torch_compile(counts):
    graphed, plain, report = pair()
    assert_same_steps(graphed, plain)
    graphed.model.layers[0].compile(backend="eager")
    with replays(counts, 0, 0):
        assert_same_steps(graphed, plain, inputs(), inputs())
    assert "compiled" in reason(report)


@pytest.mark.gpu
def test_a_capture_that_cuda_spoils_costs_only_the_graphs(counts, monkeypatch):
    graphed, plain, report = pair()
    capture_of = capture.Pool.capture
    monkeypatch.setattr(capture.Pool, "capture", lambda pool, _: capture_of(pool, torch.ones(1, device=ON).item))
    with replays(counts, 0, 0):
        assert_same_steps(graphed, plain, inputs(), inputs())
    assert "its capture raised" in reason(report)
    torch.cuda.empty_cache()
    assert torch.rand(4, device=ON).isfinite().all()


@pytest.mark.gpu
def test_replays_give_the_same_bits_and_are_the_default_for_a_small_model(counts):
    graphed, plain, _ = pair("qwen3")
    report, each = jg.patch(graphed), inputs(length=256)
    with replays(counts, 2, 2):
        for _ in range(3):
            found, truth = step(graphed, each), step(plain, each)
            assert all(torch.equal(found[name], truth[name]) for name in truth if "embed" not in name)
    assert report.swapped["graphs"] and capture.pooled_bytes()


@pytest.mark.slow
def test_the_threads_that_torch_compile_leaves_put_no_capture_off():
    code = """if True:
        import threading, time
        from torch._inductor.async_compile import AsyncCompile
        from justgoal_kernels.integrations.graphs.threads import others_use_torch
        AsyncCompile.process_pool().submit(int).result()
        print(threading.active_count() > 1, all(time.sleep(0.1) or others_use_torch() for _ in range(20)))
    """
    assert python("-c", code, TORCHINDUCTOR_COMPILE_THREADS=2).stdout.split() == ["True", "False"]
