"""Pickles of patched models: those of today, and those that version 0.1.0 wrote."""

import copy
import lzma
import pickle
import pickletools

import pytest
import torch
from support import ROOT
from test_patch import Block, assert_same

import justgoal_kernels as jg
from justgoal_kernels.runtime.dispatch.modes import observed


def load(name):
    return pickle.loads(lzma.decompress((ROOT / f"tests/stored/0.1.0/{name}.pickle.xz").read_bytes()))


def ops_of(function, *args, **kwargs):
    seen = set()
    with observed(lambda op, _: seen.add(op.name)):
        function(*args, **kwargs)
    return seen


def unpatched(model):
    jg.unpatch(plain := copy.deepcopy(model))
    return plain


def test_a_pickle_holds_only_the_options():
    jg.patch(model := Block(), skip=["mlp"])
    data = pickle.dumps(model)
    ours = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str) and "justgoal" in text}
    assert ours == {"justgoal_kernels.integrations.patch.stored"}
    assert ops_of(pickle.loads(data), torch.randn(2, 16)) == {"layer_norm", "add_rms_norm"}


def test_plain_modules_of_0_1_0_load_patched():
    """A `Block` and `Scores`, with skip=["linears"]."""
    (block, scores), x = load("patched_modules"), torch.randn(2, 3, 5, 16, requires_grad=True)
    assert ops_of(block, x) == {"layer_norm", "add_rms_norm", "glu"} and ops_of(scores, x) == {"qk_norm_rope"}
    assert "Linears" not in str(block.mlp(x).grad_fn.next_functions)
    for module in (block, scores):
        assert not ops_of(unpatched(module), x)
        assert_same(module, unpatched(module))


def test_a_transformers_model_of_0_1_0_loads_patched():
    families = pytest.importorskip("families")
    if not families.transformers.__version__.startswith("5.27."):
        pytest.skip("transformers' own classes load only in the version that pickled them")
    model, inputs = load("patched_qwen3_next"), families.batch("left")
    assert ops_of(model, **inputs) >= {"attention", "moe", "gated_delta_rule", "qk_norm_rope", "linear_cross_entropy"}
    plain = unpatched(model)
    assert not ops_of(plain, **inputs) and plain.config._attn_implementation == "sdpa"
    families.assert_same_step(families.step(model, inputs), families.step(plain, inputs))
