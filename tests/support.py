"""What the tests share. The oracles here are written apart from the library's references."""

import itertools
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import justgoal_kernels as jg
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.runtime.dispatch.dispatcher import DISPATCHERS
from justgoal_kernels.runtime.plans.target import INTERPRETING, current_target, triton_version
from justgoal_kernels.runtime.stored import sources
from justgoal_kernels.runtime.stored.files import GENERATED, write_record
from justgoal_kernels.runtime.stored.sources import read_source
from justgoal_kernels.runtime.stored.tree import EVIDENCE_FORMAT, read_kernel, read_tree

ROOT = Path(__file__).resolve().parents[1]
DEVICE = "cpu" if INTERPRETING else "cuda" if current_target() else None
HALF = torch.float16 if INTERPRETING else torch.bfloat16


def leaf(*shape, dtype=HALF, device=DEVICE):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def weight(*shape, dtype=HALF, device=DEVICE):
    """Its products with a `leaf` are of order one."""
    return (leaf(*shape, dtype=dtype, device=device) / shape[-1] ** 0.5).detach().requires_grad_()


def labels(count, classes, device=DEVICE):
    """Every third is ignored."""
    return torch.randint(classes, (count,), device=device).index_fill_(0, torch.arange(0, count, 3).to(device), -100)


def strictly(function):
    def run(*args, **kwargs):
        with jg.strict():
            return function(*args, **kwargs)

    return run


class Route(NamedTuple):
    """One way through an op: the fallback in float64, or the kernels in half precision."""

    device: str
    dtype: torch.dtype

    def leaf(self, *shape):
        return leaf(*shape, dtype=self.dtype, device=self.device)

    def weight(self, *shape):
        return weight(*shape, dtype=self.dtype, device=self.device)

    def run(self, function):
        return function if self.dtype == torch.float64 else strictly(function)


each_route = pytest.mark.parametrize(
    "route",
    [Route("cpu", torch.float64), pytest.param(Route(DEVICE, HALF), marks=pytest.mark.kernels)],
    ids=["fallback", "generated"],
)


def wide(*tensors):
    return [t if t is None else t.detach().double().requires_grad_(t.requires_grad) for t in tensors]


def assert_near(value, truth, ulps=1.5, dtype=None):
    """The relative L2 error is within so many ulp, and infinities agree."""
    assert value.shape == truth.shape
    finite = truth.isfinite()
    assert torch.equal(value[~finite].double(), truth[~finite].double())
    error, size = (value.double() - truth)[finite].norm(), truth[finite].double().norm()
    assert error <= ulps * max(torch.finfo(dtype or value.dtype).eps, 1e-6) * size, f"relative error {error / size:.3g}"


def assert_same_function(function, oracle, *inputs, ulps=1.5):
    """Outputs, and gradients for uneven incoming gradients, agree with the oracle's in float64."""
    exact = wide(*inputs)
    outputs, truths = (r if isinstance(r, tuple) else (r,) for r in (function(*inputs), oracle(*exact)))
    grads = [torch.randn_like(output).masked_fill(output.isinf(), 0) for output in outputs]
    wanted = [index for index, tensor in enumerate(inputs) if tensor is not None and tensor.requires_grad]
    outputs += torch.autograd.grad(outputs, [inputs[index] for index in wanted], grads)
    truths += torch.autograd.grad(truths, [exact[index] for index in wanted], [grad.double() for grad in grads])
    for value, truth in zip(outputs, truths, strict=True):
        assert_near(value, truth, ulps, next((t.dtype for t in inputs if t is not None and t.itemsize == 2), None))


def needed_gradients(sample, args, outputs):
    """A backward's outputs, for each input that needs a gradient. One that is left out is zero."""
    by_input = DISPATCHERS[sample.op].index_map.by_input((*outputs, None))
    found = zip(by_input, args, sample.needs(args), strict=False)
    return [torch.zeros_like(tensor) if grad is None else grad for grad, tensor, need in found if need]


def naive_rms_norm(x, weight=None, eps=1e-6, weight_offset=0.0):
    normed = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    return normed if weight is None else normed * (weight + weight_offset)


def naive_layer_norm(x, weight=None, bias=None, eps=1e-5):
    return naive_rms_norm(x - x.mean(-1, keepdim=True), weight, eps) + (0 if bias is None else bias)


def naive_add_rms_norm(x, residual, weight=None, **options):
    return naive_rms_norm(x + residual, weight, **options), x + residual


def naive_gated_rms_norm(x, gate, weight=None, eps=1e-6, activation="silu"):
    return naive_rms_norm(x, weight, eps) * gate.sigmoid() * (gate if activation == "silu" else 1)


def by_sequence(function, tensors, states, cu_seqlens):
    """`function(*tensors, state) -> (output, state)` on each document alone, with zeros past the last."""
    if cu_seqlens is None:
        return function(*tensors, states)
    found = [
        function(*(t[:, start:end] for t in tensors), None if states is None else states[index, None])
        for index, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist()))
    ]
    output, states = (torch.cat(each, axis) for each, axis in zip(zip(*found, strict=True), (1, 0), strict=True))
    return torch.cat([output, output.new_zeros(1, tensors[0].shape[1] - output.shape[1], *output.shape[2:])], 1), states


def naive_conv(x, weight, bias=None, activation=None, cu_seqlens=None, initial_state=None, return_state=False):
    def run(x, state):
        width, length = weight.shape[1], x.shape[1]
        whole = F.pad(x.mT, (width - 1, 0)) if state is None else torch.cat([state, x.mT], 2)
        total = sum(whole[..., tap : tap + length].mT * weight[:, tap] for tap in range(width))
        total = total if bias is None else total + bias
        return F.silu(total) if activation else total, whole[..., length:]

    results = by_sequence(run, [x], initial_state, cu_seqlens)
    return results if return_state else results[0]


def naive_delta_rule(q, k, v, g, beta, initial_state=None, output_final_state=False, qk_l2norm=False, cu_seqlens=None):
    """Token by token."""

    def run(q, k, v, g, beta, state):
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() if qk_l2norm else x for x in (q, k))
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None] for x in (q * q.shape[-1] ** -0.5, k))
        decay, outputs = (g if g.ndim == 4 else g[..., None]).exp()[..., None], [v[:, :0]]
        state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]) if state is None else state
        for query, key, value, kept, rate in zip(*(t.unbind(1) for t in (q, k, v, decay, beta)), strict=True):
            state = kept * state
            state = state + key * (rate[..., None] * (value - (key * state).sum(-2)))[..., None, :]
            outputs.append((query * state).sum(-2)[:, None])
        return torch.cat(outputs, 1), state

    output, state = by_sequence(run, [q, k, v, g, beta], initial_state, cu_seqlens)
    return output, state if output_final_state else None


def naive_gates(g, beta, A_log=None, dt_bias=None):
    """The log decay and the rate."""
    if A_log is not None:
        x = g if dt_bias is None else g + dt_bias.reshape(g.shape[2:])
        g = -(A_log if g.ndim == 3 else A_log[:, None]).exp() * torch.logaddexp(x, torch.zeros_like(x))
    return g, 1 / (1 + (-beta).exp())


def naive_rule_on_logits(q, k, v, g, beta, A_log=None, dt_bias=None, sigmoid_beta=False, **options):
    log_decay, rate = naive_gates(g, beta, A_log, dt_bias)
    return naive_delta_rule(q, k, v, log_decay, rate if sigmoid_beta else beta, **options)


def naive_gated_mlp(x, gate, up, down, activation=F.silu):
    return (activation(x @ gate.T) * (x @ up.T)) @ down.T


def naive_grouped_mm(a, b, offs, bias=None):
    """Every group's product on all rows, and then a mask."""
    rows = torch.arange(a.shape[0] if b.ndim == 3 else b.shape[a.ndim - 2], device=a.device)
    member = (rows < offs[:, None]) & (rows >= F.pad(offs, (1, 0))[:-1, None])
    if a.ndim == b.ndim:
        return torch.einsum("mr,gr,rn->gmn", a, member.to(a.dtype), b) + (0 if bias is None else bias)
    whole = a @ b if a.ndim == 2 else (a @ b).mT
    result = ((whole if bias is None else whole + bias[..., None, :]) * member[..., None]).sum(0)
    return result if a.ndim == 2 else result.T


def naive_moe(
    x, gate_up, down, index, weights, gate_up_bias=None, down_bias=None, activation="silu", interleaved=False,
    alpha=1.702, limit=7.0,
):  # fmt: skip
    """Every expert on every token."""
    both = torch.einsum("...h,eih->...ei", x, gate_up) + (0 if gate_up_bias is None else gate_up_bias)
    gate, up = (both[..., ::2], both[..., 1::2]) if interleaved else both.chunk(2, -1)
    if activation == "gpt_oss":
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    functions = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda gate: F.gelu(gate, approximate="tanh")}
    hidden = functions.get(activation, lambda gate: gate * (alpha * gate).sigmoid())(gate) * up
    results = torch.einsum("...ei,ehi->...eh", hidden, down) + (0 if down_bias is None else down_bias)
    shares = torch.where(index[..., None] == torch.arange(len(down), device=x.device), weights[..., None], 0).sum(-2)
    return (results * shares[..., None]).sum(-2)


def naive_rope(q, k, cos, sin, rotary_dim=None, interleaved=False):
    """Channel by channel."""
    size = rotary_dim or cos.shape[-1]

    def channel(x, c):
        if c >= size:
            return x[..., c]
        pair, leads = (c // 2, c % 2 == 0) if interleaved else (c % (size // 2), c < size // 2)
        partner = c ^ 1 if interleaved else (c + size // 2) % size
        own, other = (table[..., c if cos.shape[-1] == size else pair].unsqueeze(-2) for table in (cos, sin))
        return x[..., c] * own + x[..., partner] * (-other if leads else other)

    return tuple(torch.stack([channel(x, c) for c in range(x.shape[-1])], -1) for x in (q, k))


def naive_qk_norm_rope(q, k, q_weight, k_weight, cos, sin, eps=1e-6, weight_offset=0.0, **options):
    normed = (naive_rms_norm(x, weight, eps, weight_offset) for x, weight in ((q, q_weight), (k, k_weight)))
    return naive_rope(*normed, cos, sin, **options)


def naive_loss(logits, target, weight=None, softcap=None, z_loss=0.0, reduction="mean", **options):
    """For logits [tokens, classes]."""
    z = softcap * (logits / softcap).tanh() if softcap else logits
    weight = weight if weight is None else weight.to(z.dtype)
    counts = target != options.get("ignore_index", -100)
    losses = F.cross_entropy(z, target, weight, reduction="none", **options) + z_loss * (counts * z.logsumexp(-1) ** 2)
    total = counts.sum() if weight is None else weight[target[counts]].sum()
    return losses if reduction == "none" else losses.sum() / (total if reduction == "mean" else 1)


def naive_jsd(x, w, teacher_x, teacher_w, beta=0.5, temperature=1.0, mask=None, reduction="mean"):
    q, p = ((F.linear(*pair).double() / temperature).softmax(-1) for pair in ((x, w), (teacher_x, teacher_w)))

    def kl(first, second):
        return (first * (first / second).log()).sum(-1)

    mixture = beta * p + (1 - beta) * q
    losses = kl(p, q) if beta == 0 else kl(q, p) if beta == 1 else beta * kl(p, mixture) + (1 - beta) * kl(q, mixture)
    mask = torch.ones_like(losses) if mask is None else mask
    return {"none": losses * mask, "sum": (losses * mask).sum(), "mean": (losses * mask).sum() / mask.sum()}[reduction]


def naive_logprobs(x, weight, target, linear_bias=None, temperature=1.0, softcap=None):
    z = F.linear(x, weight, linear_bias)
    z = (softcap * (z / softcap).tanh() if softcap else z) / temperature
    return -F.cross_entropy(z, target, reduction="none"), -(z.softmax(-1) * z.log_softmax(-1)).sum(-1)


def naive_attention(
    q, k, v, sinks=None, *, is_causal=False, scale=None, window_size=(-1, -1), align="top_left", document_ids=None,
    softcap=None, attn_mask=None, return_lse=False, enable_gqa=False, dropout=1,
):  # fmt: skip
    """`dropout` multiplies the weights after they have been summed."""
    (batch, heads, rows, dim), columns = q.shape, k.shape[2]
    k, v = (t.repeat_interleave(heads // t.shape[1], 1) for t in (k, v))
    scores = q @ k.mT * (dim**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    shift = columns - rows if align == "bottom_right" else 0
    seen = torch.ones(batch, 1, rows, columns, dtype=torch.bool, device=q.device)
    seen = seen.tril(shift) if is_causal else seen
    seen = seen.triu(shift - window_size[0]) if window_size[0] >= 0 else seen
    seen = seen.tril(shift + window_size[1]) if window_size[1] >= 0 else seen
    if document_ids is not None:
        for mask, ids in zip(seen, document_ids, strict=True):
            values, counts = ids.unique_consecutive(return_counts=True)
            runs = [torch.full((n, n), i != -1) for i, n in zip(values.tolist(), counts.tolist(), strict=True)]
            mask &= torch.block_diag(*runs).to(q.device)
    if attn_mask is not None:
        scores, seen = (scores, seen & attn_mask) if attn_mask.dtype == torch.bool else (scores + attn_mask, seen)
    weights = scores.masked_fill(~seen, -torch.inf).exp()
    total = weights.sum(-1) + (0 if sinks is None else sinks.exp()[:, None])
    safe = total.masked_fill(total == 0, 1)
    output = (weights * dropout) @ v / safe[..., None]
    return (output, safe.log().masked_fill(total == 0, -torch.inf)) if return_lse else output


def naive_varlen(q, k, v, sinks, offsets_q, offsets_k, **options):
    """Each sequence on its own, then the rows past the last offset as a sequence with no keys."""
    bounds = zip(offsets_q, [*offsets_q[1:], len(q)], offsets_k, [*offsets_k[1:], offsets_k[-1]], strict=True)
    pieces = [
        naive_attention(
            *(t.transpose(0, 1)[None] for t in (q[a:b], k[c:d], v[c:d])),
            sinks, align="bottom_right", **options | {"return_lse": True},
        )
        for a, b, c, d in bounds
    ]  # fmt: skip
    output, lse = (torch.cat(each, 2)[0] for each in zip(*pieces, strict=True))
    return (output.transpose(0, 1), lse) if options.get("return_lse") else output.transpose(0, 1)


def naive_paged(q, keys, values, table, lengths, cu_seq_q=None, max_q=1, sinks=None, **options):
    """Copies each sequence's slots out one by one. Those before its window are never touched, and count as zeros."""
    offsets = list(range(len(q) + 1)) if cu_seq_q is None else cu_seq_q.tolist()
    size, left, pages, slots = keys.shape[1], options.get("window_size", (-1, -1))[0], table.tolist(), []
    for row, length, (first, stop) in zip(pages, lengths.tolist(), itertools.pairwise(offsets), strict=True):
        seen = range(0 if left < 0 else length - (stop - first) - left, length if stop > first else 0)
        slots += [row[at // size] * size + at % size if at in seen else -1 for at in range(length)]
    k, v = (F.pad(cache.flatten(0, 1), (0, 0, 0, 0, 0, 1))[slots] for cache in (keys, values))
    q = torch.cat([q[: offsets[-1]], torch.zeros_like(q[offsets[-1] :])])
    return naive_varlen(q, k, v, sinks, offsets, [0, *lengths.cumsum(0).tolist()], is_causal=True, **options)


def naive_mla(q_nope, q_rope, latents, rope, *sequences, **options):
    keys = torch.cat([latents, rope], -1)[:, :, None]
    return naive_paged(torch.cat([q_nope, q_rope], -1), keys, latents[:, :, None], *sequences, **options)


def naive_sparse_mla(q_nope, q_rope, latents, rope, indices, **options):
    """Each token is a sequence, in pages of one slot."""
    table = indices.sort(descending=True).values
    caches = (cache.flatten(0, 1)[:, None] for cache in (latents, rope))
    return naive_mla(q_nope, q_rope, *caches, table, (table >= 0).sum(1), **options)


def python(*args, cwd=ROOT, check=True, **environment):
    path = os.pathsep.join(map(str, (ROOT, ROOT / "tests")))
    environment = os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in environment.items()}
    done = subprocess.run([sys.executable, *map(str, args)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def write_files(tree, files):
    for name, text in files.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(text)


def copy_kernels(tree, op, arch=None):
    """Copies shipped kernels, with all that they reach, as if their evidence were fresh."""
    for kernel in read_tree(GENERATED, op):
        if arch in (None, kernel.arch):
            candidate = Candidate.of(kernel)
            write_files(tree, candidate.source.named(kernel.name))
            write_record((tree / kernel.name).with_suffix(".json"), kernel.evidence | {"hashes": candidate.hashes})


def user_kernel(tree, shipped, edit=lambda text: text, **evidence):
    """Puts an edited copy of a shipped portable kernel in a user's tree, as if the gate had admitted it."""
    kernel, path = read_kernel(GENERATED / f"{shipped}.py"), tree / f"{shipped}.py"
    write_files(tree, read_source(kernel.path).named(kernel.name))
    path.write_text(edit(path.read_text()))
    record = {key: value for key, value in kernel.evidence.items() if key != "admitted"}
    record["hashes"]["source"] = read_source(path).hash
    if card := current_target():  # or it would have to check itself
        record["machine"] |= {"capability": card.capability, "triton": triton_version()}
    write_record(path.with_suffix(".json"), record | evidence)
    return path


def pretend_admitted(tree, candidate):
    name = f"{candidate.op}/{candidate.arch}/{candidate.name}.py"
    write_files(tree, candidate.source.named(name))
    record = {"format": EVIDENCE_FORMAT, "gate": 0, "spec": candidate.spec, "classes": candidate.classes}
    record["times"] = {name: {"class": name, "us": 1, "torch": 2} for name in candidate.classes}
    record |= {"hashes": candidate.hashes, "machine": {"capability": 90}}
    write_record((tree / name).with_suffix(".json"), record)


def patch_kernel_file(monkeypatch, name, **values):
    """Replaces globals of a file of the tree, in every kernel that is loaded from now on."""
    run = sources._run

    def patched(path, importer):
        module = run(path, importer)
        if path.match(name):
            assert values.keys() <= vars(module).keys()
            vars(module).update(values)
        return module

    assert (GENERATED / name).is_file()
    monkeypatch.setattr(sources, "_run", patched)
