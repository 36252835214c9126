"""What `skip` takes: parts, the ops in the report, and modules."""

import copy
import pickle

import pytest
from families import assert_same_step, batch, build, ops_of, step

import justgoal_kernels as jg
from justgoal_kernels.integrations.patch import skipping
from justgoal_kernels.integrations.patch.install import paths


@pytest.fixture(scope="module")
def model():
    return build("qwen3", tie_word_embeddings=False)


def test_it_knows_the_op_of_every_fast_path():
    assert {op for path in paths(()) for op in getattr(path, "ops", ())} <= {*skipping.PARTS, *skipping.PART_OF}


def test_each_op_in_the_report_can_be_skipped(model):
    patched, truth = copy.deepcopy(model), step(model, batch("right"))
    for op in (every := jg.patch(patched).swapped).keys() - skipping.PARTS.keys():
        report = jg.patch(patched, skip=op)
        assert op not in report.swapped and op not in ops_of(patched, batch())
        assert len(every.keys() - report.swapped.keys()) <= 3
        assert all("could tell the difference" in entry.reason for entry in report.left)  # of an op that is now unknown
        assert_same_step(step(patched, batch("right")), truth)


def test_a_module_is_left_alone_with_all_inside_it_also_in_a_copy(model):
    skip = ["model.layers.0", lambda name, module: name.endswith(("k_norm", "lm_head"))]
    report = jg.patch(patched := copy.deepcopy(model), skip=skip)
    assert not [entry for entry in report.entries if "layers.0" in entry.name or "k_norm" in entry.name]
    assert {entry.what for entry in report.left} == {"linears"}  # whose products may not pass a norm that is unknown
    for each in (patched, pickle.loads(pickle.dumps(patched))):
        ops = ops_of(each, batch())
        assert [ops.count(op) for op in ("attention", "rope", "cross_entropy")] == [1, 1, 1]
        assert not {"qk_norm_rope", "linear_cross_entropy"} & set(ops)
        assert_same_step(step(each, batch("left")), step(model, batch("left")))


def test_a_module_with_the_name_of_a_part_is_not_taken_for_the_part(model):
    report = jg.patch(copy.deepcopy(model), skip="model.layers.0.mlp")
    assert report.swapped["glu"] == ["model.layers.1.mlp"]


@pytest.mark.parametrize(
    ("skip", "error", "words"),
    [("model.layers.9", ValueError, "'model.layers.9'"), (3, TypeError, "not int"), ([int], TypeError, "not a class")],
)
def test_a_bad_skip_is_refused_and_changes_nothing(model, skip, error, words):
    report = jg.patch(patched := copy.deepcopy(model))
    with pytest.raises(error, match=words):
        jg.patch(patched, skip=skip)
    assert report.swapped and not report.bypassed
