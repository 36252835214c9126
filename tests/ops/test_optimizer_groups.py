"""AdamW's own options in parameter groups and in saved state, and parameters that share memory."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import HALF, ROOT, assert_near
from test_adamw import give_gradients, twins

import justgoal_kernels as jg

SHAPES = [(5,), (3, 7), (9,)]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def options_of(optimizer):
    return [(group.get("max_grad_norm"), group.get("stochastic_rounding", False)) for group in optimizer.param_groups]


@pytest.mark.parametrize(
    ("default", "groups", "clipped"),
    [
        (None, [{"max_grad_norm": 0.5}, {}, {}], {0.5: [0]}),
        (0.5, [{}, {"max_grad_norm": None}, {}], {0.5: [0, 2]}),
        (0.5, [{}, {}, {"max_grad_norm": 0.1}], {0.5: [0, 1], 0.1: [2]}),
    ],
)
def test_groups_with_one_limit_are_clipped_together(device, default, groups, clipped):
    ours, theirs = twins(device, SHAPES)
    groups = [{"params": [param], **group} for param, group in zip(ours, groups, strict=True)]
    optimizer = jg.optim.AdamW(groups[:2], 0.1, eps=0.1, max_grad_norm=default)
    optimizer.add_param_group(groups[2])
    give_gradients(ours, theirs)
    norms = [torch.nn.utils.clip_grad_norm_([theirs[i] for i in each], limit) for limit, each in clipped.items()]
    optimizer.step()
    torch.optim.AdamW(theirs, 0.1, eps=0.1).step()
    torch.testing.assert_close((ours, optimizer.grad_norm), (theirs, torch.stack(norms).norm()))


@pytest.mark.parametrize("default", [False, True])
def test_a_group_chooses_its_rounding(default):
    params = [torch.ones(4000, dtype=torch.bfloat16) for _ in range(2)]
    groups = [{"params": params[:1]}, {"params": params[1:], "stochastic_rounding": not default}]
    for param in params:
        param.grad = torch.ones_like(param)
    jg.optim.AdamW(groups, 2**-11, weight_decay=0.0, stochastic_rounding=default).step()
    moved = [(param < 1).double().mean().item() for param in params]
    assert moved == pytest.approx([1 / 8, 0] if default else [0, 1 / 8], abs=0.02)


def test_the_options_survive_every_way_of_saving():
    def build(kind, **options):
        return kind([{"params": [torch.ones(3)]}, {"params": [torch.ones(3)]}], **options)

    source = build(jg.optim.AdamW, max_grad_norm=0.5)
    source.param_groups[1].update(max_grad_norm=None, stochastic_rounding=True)
    loaded, torchs, back = build(jg.optim.AdamW, max_grad_norm=9.0), build(torch.optim.AdamW), build(jg.optim.AdamW)
    loaded.load_state_dict(source.state_dict())
    torchs.load_state_dict(source.state_dict())
    back.load_state_dict(torchs.state_dict())
    for each in (loaded, back, copy.deepcopy(source), pickle.loads(pickle.dumps(source))):
        assert options_of(each) == [(0.5, False), (None, True)]
    source.load_state_dict(build(torch.optim.AdamW).state_dict())
    assert options_of(source) == [(0.5, False), (None, True)]
    assert build(jg.optim.AdamW).state_dict() == build(torch.optim.AdamW).state_dict()
    source.max_grad_norm = 2.0
    assert (source.max_grad_norm, options_of(source)) == (2.0, [(2.0, False), (2.0, True)])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("form", ["optimizer", "state_dict", "distributed checkpoint"])
def test_what_version_0_1_0_saved_resumes(form, tmp_path):
    record = torch.load(ROOT / "tests/data/adamw-0.1.0.pt")
    saved = torch.load(io.BytesIO(record["saved"]), weights_only=False)
    optimizer, state = saved["optimizer"], saved["state_dict"]
    (param,) = params_of(optimizer)
    param.grad = torch.arange(6.0)
    if form != "optimizer":
        optimizer = jg.optim.AdamW([param], 0.0, max_grad_norm=0.5, stochastic_rounding=True)
        if form == "distributed checkpoint":
            dcp.save(state, checkpoint_id=tmp_path)
            optimizer.step()
            state = optimizer.state_dict()
            dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
        optimizer.load_state_dict(state)
    optimizer.step()
    assert options_of(optimizer) == [(0.5, True)]
    torch.testing.assert_close(param, record["after_next_step"])


@pytest.mark.parametrize(
    ("kind", "group", "words"),
    [
        (jg.optim.AdamW, {"max_grad_norm": -1.0}, "max_grad_norm must be positive"),
        (jg.optim.AdamW, {"decoupled_weight_decay": False}, "decouples weight decay"),
        (jg.optim.AdamW, {"differentiable": True}, "for the whole optimizer"),
        (jg.optim.Muon, {"max_grad_norm": 1.0}, "Muon has no option max_grad_norm"),
        (jg.optim.Muon, {"stochastic_rounding": True}, "Muon has no option stochastic_rounding"),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused(kind, group, words):
    param = torch.ones(2, 2)
    param.grad = torch.ones(2, 2)
    with pytest.raises(ValueError, match=words):
        kind([{"params": [param], **group}]).step()
    optimizer = kind([param])
    optimizer.param_groups[0].update(group)
    with pytest.raises(ValueError, match=words):
        optimizer.step()
    assert (param == 1).all()


def test_a_change_of_dtype_gradients_or_memory_between_steps_is_followed(device):
    ours, theirs = twins(device, [(4,), (4,), (4,)])
    optimizers = jg.optim.AdamW(ours, 0.1), torch.optim.AdamW(theirs, 0.1, foreach=False)
    for change in ("none", "shared memory", "no gradient", "dtype"):
        for optimizer, params in zip(optimizers, (ours, theirs), strict=True):
            if change == "shared memory":
                params[1].data = params[0].data
            if change == "dtype":
                params[2].data = params[2].data.half()
                del optimizer.state[params[2]]
            for param in params:
                param.grad = None if change == "no gradient" and param is params[0] else torch.ones_like(param)
            optimizer.step()
        torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=2e-3)


SHARING = {
    "listed twice": lambda flat: 2 * [flat.view(16, 16)],
    "one storage": lambda flat: [flat.view(16, 16), flat.view(16, 16)],
    "overlapping": lambda flat: [flat[:192].view(12, 16), flat[64:].view(12, 16), flat.view(16, 16).T],
    "disjoint": lambda flat: [flat[:128].view(8, 16), flat[128:].view(8, 16)],
}


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("sharing", SHARING)
@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_parameters_that_share_memory_are_stepped_in_turn(device, name, sharing):
    flats = [each.detach() for (each,) in twins(device, [(256,)])]
    start, (ours, theirs) = flats[0].clone(), (SHARING[sharing](flat) for flat in flats)
    optimizer = getattr(jg.optim, name)(ours, 0.1, weight_decay=1.0)
    optimizer._precision = HALF
    plain = getattr(torch.optim, name)(theirs, 0.1, weight_decay=1.0, **({"foreach": False} if name == "AdamW" else {}))
    for _ in range(2):
        give_gradients(ours, theirs)
        optimizer.step()
        plain.step()
    assert_near(flats[0] - start, flats[1] - start, 2, torch.bfloat16 if name == "Muon" else torch.float32)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_the_gradient_of_a_parameter_listed_twice_counts_once_in_the_norm():
    param = torch.ones(4)
    optimizer, param.grad = jg.optim.AdamW([param, param], max_grad_norm=1.0), torch.ones(4)
    optimizer.step()
    assert optimizer.grad_norm == 2
