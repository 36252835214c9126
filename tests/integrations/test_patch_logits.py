"""The logits of a patched training step: an ordinary Tensor to whoever reads them, and free to whoever does not."""

import copy
import functools
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from families import VOCABULARY, assert_same_step, batch, build, is_lazy, ops_of, step
from support import DEVICE, HALF
from torch.utils._python_dispatch import TorchDispatchMode

import justgoal_kernels as jg
from justgoal_kernels.runtime.dispatch.modes import observed


@pytest.fixture(params=["gemma2", "phi"])  # a softcap and a tied head; a bias
def pair(request):
    one = {"layer_types": ["full_attention"]} if request.param == "gemma2" else {}
    jg.patch(patched := copy.deepcopy(model := build(request.param, num_hidden_layers=1, **one)))
    return patched, model


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


def hooked(logits):
    logits.register_hook(lambda grad: 3 * grad)
    return logits.square().mean()


def in_place(logits):
    logits[..., :5] = 0
    return logits.div_(2).transpose_(0, 1)[3].sin().mean()


def with_penalty(logits):
    (grad,) = torch.autograd.grad(logits.sin().sum(), logits, create_graph=True)
    return grad.square().mean()


USES = {
    "function": Squared.apply,
    "hook": hooked,
    "in place": in_place,
    "second derivative": with_penalty,
    "views": lambda logits: F.log_softmax(logits, -1)[..., 0].mean() + (2 * logits - logits[:, :1]).square().mean(),
    "copies": lambda logits: (logits.clone().mul_(2) * logits.double() * logits.detach()).mean(),
    "our loss": lambda logits: jg.cross_entropy(logits.mT, batch()["labels"]),
    "compiled": lambda logits: torch.compile(lambda x: x.square().mean(), backend="aot_eager")(logits),
}


@pytest.mark.parametrize("use", USES)
def test_a_second_loss_on_them_gets_its_gradients(pair, use):
    results = []
    for model in pair:
        loss, logits = model(**batch(), return_dict=False)
        assert isinstance(logits, torch.Tensor) and is_lazy(logits) == (model is pair[0])
        total = USES[use](logits) + loss
        total.backward()
        results.append({"loss": total.detach()} | {name: p.grad for name, p in model.named_parameters()})
    assert_same_step(*results)


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_a_compiled_function_reads_them_only_if_it_must_and_traces_them_once_they_are_read(pair):
    """accelerate widens a compiled model's logits in such a function."""
    graphs = []
    compiled = functools.partial(torch.compile, backend=lambda graph, inputs: graphs.append(graph) or graph)
    found, expected = (model(**batch()).logits for model in pair)
    torch.compiler.reset()
    widened = compiled(lambda logits: logits.double())(found)
    assert is_lazy(widened)
    torch.testing.assert_close(compiled(lambda logits: logits.sum(0))(widened).float(), expected.sum(0))
    assert not graphs
    torch.testing.assert_close(compiled(lambda logits: logits.sum(0), fullgraph=True)(found[:]), expected.sum(0))
    assert len(graphs) == 1


def kept_by_a_hook(model):
    output, seen = model(**batch()), []
    output.logits.register_hook(seen.append)
    loss = output.loss
    del output
    (3 * loss).backward()
    return seen[0]


def changed_by_a_hook(model):
    output = model(**batch())
    output.logits.register_hook(lambda grad: grad.clamp(min=0))
    output.loss.backward()
    return model.lm_head.weight.grad


def retained(model):
    output = model(**batch(), num_items_in_batch=7)
    output.logits.retain_grad()
    output.loss.backward()
    return output.logits.grad


def asked_for(model):
    output = model(**batch())
    return torch.autograd.grad(output.loss, [output.logits, model.lm_head.weight])[0]


def penalised(model):
    weight = model.lm_head.weight
    (grad,) = torch.autograd.grad(model(**batch()).loss, weight, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), weight)[0]


@pytest.mark.parametrize("gradient", [kept_by_a_hook, changed_by_a_hook, retained, asked_for, penalised])
def test_the_models_own_loss_passes_through_them(pair, gradient):
    found, expected = (gradient(model) for model in pair)
    pair[0].lm_head.weight.data.mul_(2)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def test_unread_logits_leave_the_backward_to_the_fused_loss_and_keep_nothing_once_dropped(pair):
    output, ran = pair[0](**batch()), []
    loss, snapshot = output.loss, weakref.ref(output.logits.snapshot)
    output.logits.register_hook(lambda grad: None)  # as FSDP does
    del output
    with observed(lambda op, _: ran.append(op.name)):
        loss.backward()
    assert not ran and snapshot() is None
    expected = step(pair[1], batch())
    assert_same_step({"loss": loss.detach()} | {name: p.grad for name, p in pair[0].named_parameters()}, expected)


def saved_and_loaded(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def gathered(logits):
    accelerate = pytest.importorskip("accelerate")
    accelerate.PartialState(cpu=True)
    return accelerate.utils.gather(accelerate.utils.pad_across_processes(logits, dim=1))


READS = {
    "list": lambda logits: torch.tensor(logits.tolist()),
    "numpy": lambda logits: torch.from_numpy(logits.detach().numpy()),
    "dlpack": lambda logits: torch.from_dlpack(logits.detach()),
    "memory": lambda logits: torch.empty(0).set_(logits.untyped_storage()).view(logits.shape),
    "file": saved_and_loaded,
    "deep copy": lambda logits: copy.deepcopy(logits.detach()),
    "accelerate": gathered,
    "inference mode": lambda logits: torch.inference_mode()(lambda: logits + 0)(),
}


@pytest.mark.parametrize("read", READS)
def test_they_can_be_read_in_any_way(pair, read):
    found, expected = (READS[read](model(**batch()).logits) for model in pair)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


class Largest(TorchDispatchMode):
    """Of the tensors that ops make, but for the fused loss's own."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor:
            self.elements = max(self.elements, result.numel())
        return result


def test_they_cost_nothing_until_their_values_are_read(pair):
    output = pair[0](**batch(length=200))
    with Largest() as largest:
        logits = output.logits.float().clone().to(torch.float64).detach().contiguous()
        assert (logits.size(-1), logits.dim(), logits.numel(), len(logits)) == (VOCABULARY, 3, 400 * VOCABULARY, 2)
        assert output.logits.requires_grad and output.logits.grad_fn is not None
    output.loss.backward()
    assert largest.elements == 0 and is_lazy(logits) and is_lazy(output.logits)


@pytest.mark.parametrize("change", ["optimizer", "data", "new data", "load", "free"])
def test_they_are_those_of_the_forward_whatever_changes_afterwards(pair, change):
    patched, model = pair
    output = patched(**batch(), output_hidden_states=True)
    if change == "optimizer":
        output.loss.backward()
        torch.optim.AdamW(patched.parameters(), lr=1.0, fused=True).step()
    elif change == "load":
        patched.load_state_dict({name: 2 * value for name, value in model.state_dict().items()})
    for tensor in (*patched.lm_head.parameters(), output.hidden_states[-1]):
        if change == "data":
            tensor.data.add_(1)
        elif change == "new data":
            tensor.data = tensor.data + 1
        elif change == "free":
            tensor.untyped_storage().resize_(0)
    torch.testing.assert_close(output.logits, model(**batch()).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_evaluation_makes_them_only_if_they_are_read(pair, mode):
    with mode():
        found, expected = (model.eval()(**batch("right")) for model in pair)
        torch.testing.assert_close(found.loss, expected.loss)
        found_again = pair[0](**batch())
        assert is_lazy(found.logits) and is_lazy(found_again.logits)
        expected_again = pair[1](**batch()).logits
        torch.testing.assert_close(found_again.logits, expected_again, rtol=1e-4, atol=1e-4)
    pair[0].lm_head.weight.data.mul_(2)
    torch.testing.assert_close(found.logits[:, :16], expected.logits[:, :16], rtol=1e-4, atol=1e-4)


def test_they_are_made_at_once_where_a_copy_of_the_weight_would_take_more_memory(pair, monkeypatch):
    monkeypatch.setattr("justgoal_kernels.integrations.patch.projection._LARGE_HEAD_BYTES", 0)
    assert [is_lazy(pair[0](**batch(length=length)).logits) for length in (7, 8)] == [False, True]
    assert_same_step(*(step(model, batch(length=7)) for model in pair))


def test_they_are_made_at_once_without_labels_and_when_the_head_is_skipped(pair):
    patched = pair[0]
    assert type(patched(batch()["input_ids"]).logits) is torch.Tensor
    jg.patch(patched, skip=["head"])
    assert type(patched(**batch()).logits) is torch.Tensor and "cross_entropy" in ops_of(patched, batch())


@pytest.mark.kernels
def test_our_ops_run_their_kernels_on_them():
    jg.patch(model := build("llama", num_hidden_layers=0).to(DEVICE, HALF))
    inputs = batch(length=4, device=DEVICE)
    logits = model(**inputs).logits
    with jg.strict():
        loss = jg.cross_entropy(logits.view(-1, VOCABULARY), inputs["labels"].flatten())
        normed = jg.rms_norm(model(**inputs).logits)
    torch.testing.assert_close(loss, F.cross_entropy(logits.float().mT, inputs["labels"]))
    torch.testing.assert_close(normed, F.rms_norm(logits, [VOCABULARY]))
    assert torch.autograd.grad(normed[0, 0, 0], model.lm_head.weight)[0].any()


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.parametrize("training", [True, False])
def test_a_trace_computes_the_logits_and_the_loss_of_its_own_input(pair, training):
    def results(model, tokens):
        output = model.requires_grad_(False).train(training)(tokens, labels=tokens, use_cache=False)
        return output.loss, output.logits + 0

    (patched, model), (first, second) = pair, (batch(seed=seed)["input_ids"] for seed in (1, 2))
    results(patched, first)
    traced = torch.jit.trace(lambda tokens: results(patched, tokens), first, check_trace=False)
    torch.testing.assert_close(traced(second), results(model, second), atol=1e-4, rtol=1e-4)
