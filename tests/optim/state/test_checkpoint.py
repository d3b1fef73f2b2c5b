"""Checkpoints resume exactly, move between modes and torch.optim, and never half load."""

import copy
import io
import itertools
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed.checkpoint import CheckpointException, DefaultLoadPlanner, load, save
from torch.distributed.checkpoint import state_dict as dcp

import fusedopt
from tests.optim import harness as h

MODES = {
    "default": {},
    "nearest": {"rounding": "nearest"},
    "master": {"master_weights": True},
    "fp32 state": {"state_dtype": torch.float32},
    "int8": {"state_dtype": torch.int8},
    "master, int8, ema": {"master_weights": True, "state_dtype": torch.int8, "ema_decay": 0.9},
}
DEFAULT_STORAGE = {"rounding": "stochastic", "master_weights": False, "state_dtype": None}


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def trained(name="AdamW", dtype=torch.bfloat16, shapes=h.CODED_SHAPES, **options):
    optimizer = h.ours(name, h.parameters(shapes, dtype), **options)
    h.train(optimizer, steps=range(2))
    return optimizer


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize(
    ("name", "dtype"), [("AdamW", torch.bfloat16), ("Momentum", torch.float16)]
)
def test_a_resumed_run_equals_an_unbroken_one(backend, name, dtype, mode):
    unbroken = trained(name, dtype, **mode)
    resumed = h.ours(name, h.copies(h.held(unbroken)), lr=9.0, **mode)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    h.train(unbroken, resumed, steps=[2])
    h.assert_identical(h.snapshot(resumed), h.snapshot(unbroken))


@pytest.mark.parametrize("name", ["Momentum", "Adagrad", "AdamW"])
def test_any_mode_loads_into_any_other_and_the_constructor_wins(name):
    for source_mode, mode in itertools.product(MODES.values(), repeat=2):
        source, native = trained(name, **source_mode), trained(name, **mode)
        target = h.ours(name, h.copies(h.held(source)), **DEFAULT_STORAGE | mode)
        target.load_state_dict(through_a_file(source.state_dict()))
        wanted = source.export_state_dict()["state"][0]
        for key, value in target.export_state_dict()["state"][0].items():
            assert (value.float() - wanted[key].float()).norm() <= value.float().norm() / 16
        h.train(target, steps=[2])
        layouts = [
            {k: v.dtype for k, v in h.snapshot(o).items() if not k.endswith(("ema", "step"))}
            for o in (target, native)
        ]
        assert layouts[0] == layouts[1]


@pytest.mark.parametrize("name", h.EIGHT)
@pytest.mark.parametrize("builders", [(h.ours, h.theirs), (h.theirs, h.ours)], ids=["out", "in"])
def test_default_checkpoints_move_to_and_from_torch_mid_run(walker, name, builders):
    source = builders[0](name, h.parameters())
    h.train(source)
    target = builders[1](name, h.copies(h.held(source)), lr=9.0)
    target.load_state_dict(through_a_file(source.state_dict()))
    h.train(source, target)
    h.assert_follows(target, source)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_every_mode_exports_for_torch(mode):
    source = trained(**mode)
    before = h.snapshot(source)
    target = h.theirs("AdamW", [source.master_weight(p).requires_grad_() for p in h.held(source)])
    exported = through_a_file(source.export_state_dict())
    assert exported["param_groups"] == target.state_dict()["param_groups"]
    assert exported["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq"}
    h.assert_identical(h.snapshot(source), before)
    target.load_state_dict(exported)
    h.train(source, target, steps=[2])
    weights = [dict(enumerate(p.detach() for p in h.held(o))) for o in (source, target)]
    h.assert_near(*weights, roundings=1)


def test_8_bit_state_follows_a_change_of_memory_format(walker):
    moved = trained(dtype=torch.float32, shapes=[(16, 32, 3, 3)], state_dtype=torch.int8)
    (weight,), saved = h.held(moved), through_a_file(moved.state_dict())
    weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    loaded = h.ours("AdamW", h.copies([weight]), state_dtype=torch.int8)
    loaded.load_state_dict(saved)
    still = trained(dtype=torch.float32, shapes=[(16, 32, 3, 3)], state_dtype=torch.int8)
    h.train(moved, loaded, still, steps=[2])
    assert torch.equal(weight, h.held(loaded)[0]) and (weight - h.held(still)[0]).abs().max() < 0.01
    saved = moved.state_dict()  # as a format that drops strides would return it
    saved["state"][0] = {
        key: value.contiguous().clone() for key, value in saved["state"][0].items()
    }
    loaded.load_state_dict(saved)
    h.train(moved, loaded, steps=[3])
    h.assert_identical(h.snapshot(loaded), h.snapshot(moved))


def test_our_other_options_stay_where_the_checkpoint_has_none():
    target = h.ours("Adam", h.parameters(), l1_decay=0.1, ema_decay=0.5)
    target.load_state_dict(h.theirs("Adam", h.parameters()).state_dict())
    assert (target.param_groups[0]["l1_decay"], target.param_groups[0]["ema_decay"]) == (0.1, 0.5)
    target.load_state_dict(h.ours("Adam", h.parameters(), l1_decay=0.3).state_dict())
    assert (target.param_groups[0]["l1_decay"], target.param_groups[0]["ema_decay"]) == (0.3, 0.5)


def test_storage_that_was_not_chosen_follows_each_checkpoint_in_turn():
    target = h.ours("AdamW", h.parameters(h.CODED_SHAPES, torch.bfloat16))
    for mode in (*MODES.values(), {}):
        source = trained(**mode)
        target.load_state_dict(through_a_file(source.state_dict()))
        target = pickle.loads(pickle.dumps(target))
        h.assert_identical(target.state_dict()["state"], source.state_dict()["state"])
        for name in DEFAULT_STORAGE:
            assert target.param_groups[0].get(name) == mode.get(name)


def test_storage_that_a_group_was_given_or_edited_to_stands():
    saved = trained(master_weights=True, state_dtype=torch.int8).state_dict()
    params = h.parameters(h.CODED_SHAPES, torch.bfloat16)
    target = h.ours("AdamW", [{"params": params, "master_weights": False}])
    target.load_state_dict(saved)
    assert "exp_avg_ratio8_code" in target.state[params[0]]
    assert "weight_remainder" not in target.state[params[0]]
    target.param_groups[0]["state_dtype"] = "float32"
    target.load_state_dict(saved)
    assert target.state[params[0]]["exp_avg"].dtype is torch.float32


@pytest.mark.parametrize("name", h.EIGHT)
@pytest.mark.parametrize("option", ["fused", "capturable"])
def test_fused_and_capturable_stand_where_given_and_otherwise_follow(name, option):
    given, plain = h.ours(name, h.parameters(), **{option: True}), h.ours(name, h.parameters())
    given.load_state_dict(h.theirs(name, h.parameters()).state_dict())
    plain.load_state_dict(given.state_dict())
    assert given.param_groups[0][option] and plain.param_groups[0][option]


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_weight_listed_twice_resumes():
    mode = MODES["master, int8, ema"]
    unbroken = h.ours("AdamW", h.parameters(h.CODED_SHAPES[:1], torch.bfloat16) * 2, **mode)
    h.train(unbroken, steps=[0])
    resumed = h.ours("AdamW", h.copies(h.held(unbroken)[:1]) * 2)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    h.train(unbroken, resumed, steps=[1])
    h.assert_identical(h.snapshot(resumed), h.snapshot(unbroken))
    assert len(resumed.export_state_dict()["state"]) == 1


def test_threads_can_save_at_once():
    optimizer = trained(master_weights=True)
    optimizer.register_state_dict_pre_hook(lambda _: time.sleep(0.01))  # so that they overlap
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: optimizer.state_dict()["state"], range(4)))
    h.assert_identical(results, [optimizer.state_dict()["state"]] * 4)


@pytest.mark.parametrize("spelling", [torch.int8, "int8", "torch.int8"], ids=repr)
def test_a_state_dtype_may_be_a_name_and_is_saved_as_one(spelling):
    optimizer = trained(state_dtype=spelling)
    optimizer.add_param_group({"params": h.parameters([(2,)]), "state_dtype": spelling})
    assert [group["state_dtype"] for group in optimizer.param_groups] == [torch.int8] * 2
    model = torch.nn.ParameterList(h.held(optimizer))
    options = dcp.StateDictOptions(full_state_dict=True, cpu_offload=True)
    saved = dcp.get_optimizer_state_dict(model, optimizer, options=options)
    assert saved["param_groups"][0]["state_dtype"] == "int8"
    assert "exp_avg_ratio8_code" in saved["state"]["0"]


def test_step_counts_load_as_numbers_and_are_saved_where_torch_keeps_them(walker):
    optimizer = trained(dtype=torch.float32)
    saved = through_a_file(optimizer.state_dict())
    assert optimizer.state_dict()["state"][0]["step"].device.type == "cpu"
    saved["state"][0]["step"], saved["state"][1]["step"] = 7, torch.tensor([8])
    optimizer.load_state_dict(saved)
    h.train(optimizer, steps=[0])
    assert [state["step"].item() for state in optimizer.state.values()] == [8, 9]
    assert trained(fused=True).state_dict()["state"][0]["step"].device == h.DEVICE


def rename(state, old, new):
    state[new] = state.pop(old)


MISFITS = {
    "storage version 2": lambda saved: saved["param_groups"][0].update(storage_version=2),
    "has shape": lambda saved: saved["state"][1].update(exp_avg=torch.zeros(8)),
    "needs \\(131,\\)": lambda saved: saved["state"][0].update(
        exp_avg_sq_log8_header=torch.zeros(9, 2).byte()
    ),
    "lacks 'exp_avg_sq'": lambda saved: saved["state"][1].pop("exp_avg_sq"),
    "pairs of bytes": lambda saved: saved["state"][0].update(
        weight_remainder=torch.zeros(3, 1391, 2)
    ),
    "lacks 'step'": lambda saved: saved["state"][1].pop("step"),
    "does not use": lambda saved: rename(
        saved["state"][0], "exp_avg_ratio8_header", "exp_avg_new8_header"
    ),
    "groups lack 'betas'": lambda saved: saved["param_groups"][0].pop("betas"),
    "doesn't match the size": lambda saved: saved["param_groups"][0]["params"].pop(),
    "different number": lambda saved: saved["param_groups"].append(saved["param_groups"][0]),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_checkpoint_that_does_not_fit_changes_nothing(message):
    optimizer = trained(state_dtype=torch.int8)
    saved = through_a_file(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 9.0
    MISFITS[message](saved)
    h.train(optimizer, steps=[2])
    before = h.snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    h.assert_identical(h.snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == h.EIGHT["AdamW"]["lr"]


NEARLY_FITTING = {
    "another dtype": ("exp_avg", lambda moment: moment.double()),
    "another layout": ("exp_avg", lambda moment: moment.t().contiguous().t()),
    "a count in a list": ("step", lambda count: count.reshape(1)),
    "an integer count": ("step", lambda count: count.long()),
}


@pytest.mark.parametrize(("key", "change"), NEARLY_FITTING.values(), ids=NEARLY_FITTING)
def test_plain_state_that_nearly_fits_is_converted_and_shares_no_dict(key, change):
    optimizer = trained(dtype=torch.float32)
    before, saved = h.snapshot(optimizer), optimizer.state_dict()
    saved["state"][0][key] = change(saved["state"][0][key])
    h.assert_identical(h.snapshot(optimizer), before)
    optimizer.load_state_dict(saved)
    saved["state"][1].clear()
    h.assert_identical(h.snapshot(optimizer), before)
    assert optimizer.state[h.held(optimizer)[0]]["exp_avg"].is_contiguous()
    saved["state"][0] |= {"exp_avg": before["0.exp_avg"][1:], "step": before["0.step"]}
    with pytest.raises(ValueError, match="has shape"):
        optimizer.load_state_dict(saved)
    saved = optimizer.state_dict()
    del saved["state"][0]["step"]
    with pytest.raises(ValueError, match="lacks 'step'"):
        optimizer.load_state_dict(saved)


def test_the_users_hooks_see_the_whole_state():
    optimizer, seen = trained(), []
    optimizer.register_state_dict_post_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [2, 2, 2]


@pytest.mark.parametrize("name", ["Momentum", "Adagrad", "AdamW"])
@pytest.mark.parametrize("flatten", [False, True])
def test_distributed_checkpoints_carry_every_kind_of_state(name, flatten):
    mode = MODES["master, int8, ema"] | {"max_weight_norm": 30.0, "max_grad_norm": 9.0}
    options = dcp.StateDictOptions(flatten_optimizer_state_dict=flatten)
    source = trained(name, **mode)
    model = torch.nn.ParameterList(h.held(source))
    saved = copy.deepcopy(dcp.get_optimizer_state_dict(model, source, options=options))
    twin = torch.nn.ParameterList(h.copies(model))
    target = h.ours(name, twin.parameters(), **mode)
    dcp.set_optimizer_state_dict(twin, target, saved, options=options)
    h.train(source, target, steps=[2])
    h.assert_identical(h.snapshot(target), h.snapshot(source))


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    "mode", [MODES["master"], MODES["fp32 state"], {"ema_decay": 0.9, "l1_decay": 0.1}], ids=str
)
def test_a_distributed_load_drops_no_option_unless_told_to(mode, flatten, tmp_path):
    def state(optimizer):
        model = torch.nn.ParameterList(h.held(optimizer))
        options = dcp.StateDictOptions(flatten_optimizer_state_dict=flatten)
        return {"optimizer": dcp.get_optimizer_state_dict(model, optimizer, options=options)}

    save(state(trained(**mode)), checkpoint_id=tmp_path)
    plain = h.ours("AdamW", h.parameters(h.CODED_SHAPES, torch.bfloat16))
    template, before = state(plain), h.snapshot(plain)
    with pytest.raises(CheckpointException, match=f"has {' and '.join(mode)}, and"):
        load(template, checkpoint_id=tmp_path)
    h.assert_identical(h.snapshot(plain), before)
    for told in (mode, {name: DEFAULT_STORAGE.get(name, mode[name]) for name in mode}):
        target = h.ours("AdamW", h.copies(h.held(plain)), **told)
        load(state(target), checkpoint_id=tmp_path)
        assert target.state[h.held(target)[0]]["step"] == 2


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("error", "ignore:torch.distributed is (disabled|unavailable)")
def test_a_distributed_load_is_refused_only_if_our_state_would_be_lost(tmp_path):
    def state(make, **own_keys):
        alive.append(make([{"params": model.parameters(), **own_keys}], lr=0.5))
        return {"model": model, "optimizer": dcp.get_optimizer_state_dict(model, alive[-1])}

    model, alive = torch.nn.Linear(2, 2), []
    save(state(torch.optim.AdamW, ema_decay=0.9, rounding="up"), checkpoint_id=tmp_path / "torch")
    theirs, ours = state(torch.optim.AdamW), copy.deepcopy(state(fusedopt.AdamW))
    load(theirs, checkpoint_id=tmp_path / "torch")

    save(state(fusedopt.AdamW, ema_decay=0.9), checkpoint_id=tmp_path / "average")
    for other in theirs, {"model": model}:
        load(other, checkpoint_id=tmp_path / "average")
    with pytest.raises(CheckpointException, match="has ema_decay"):
        load(ours, checkpoint_id=tmp_path / "average")
    with pytest.warns(UserWarning, match="has ema_decay"):
        partly = DefaultLoadPlanner(allow_partial_load=True)
        load(ours, checkpoint_id=tmp_path / "average", planner=partly)

    for lr in 1, torch.tensor(1.0):  # these groups hold no float
        master, folder = (
            fusedopt.SGD(model.parameters(), lr, master_weights=True),
            tmp_path / str(lr),
        )
        save({"optimizer": master}, checkpoint_id=folder)
        with pytest.raises(CheckpointException, match="has master_weights"):
            load({"optimizer": fusedopt.SGD(model.parameters(), lr)}, checkpoint_id=folder)

    scheduled = state(fusedopt.AdamW)
    scheduled["optimizer"]["param_groups"][0].update(l1_decay=0.1, ema_decay=None)
    save(scheduled, checkpoint_id=tmp_path / "scheduled")
    with pytest.warns(UserWarning, match="has ema_decay and l1_decay"):
        load(state(fusedopt.AdamW), checkpoint_id=tmp_path / "scheduled")


@pytest.mark.parametrize("name", ["SGD", "Momentum", "Adagrad", "AdamW"])
def test_saving_and_loading_give_the_same_with_a_hook_and_without(name):
    def resumed(hooked):
        lr, (first, *rest) = torch.tensor(0.1), zip("abcd", h.parameters(), strict=True)
        groups = [{"params": [first], "notes": [1]}, {"params": rest}]
        optimizer = h.ours(name, groups, lr=lr)
        h.train(optimizer)
        if hooked:
            optimizer.register_state_dict_pre_hook(lambda _: None)
            optimizer.register_load_state_dict_pre_hook(lambda *_: None)
        saved = optimizer.state_dict()
        assert not any(vars(t) for entries in saved["state"].values() for t in entries.values())
        del saved["param_groups"][1]["param_names"]
        optimizer.load_state_dict(saved)
        one, other = optimizer.param_groups
        assert one["lr"] is other["lr"] is not lr and one["notes"] is not groups[0]["notes"]
        assert saved["param_groups"][1]["params"] == [1, 2, 3]
        h.train(optimizer)
        return h.snapshot(optimizer), optimizer.state_dict()["param_groups"]

    quick, hooked = map(resumed, (False, True))
    h.assert_identical(quick[0], hooked[0])
    assert quick[1] == hooked[1]


def test_a_class_behind_ours_and_a_users_own_state_are_saved():
    class Tagging(torch.optim.Optimizer):
        def state_dict(self):
            return super().state_dict() | {"tag": 1}

    class Tagged(fusedopt.AdamW, Tagging):
        pass

    assert Tagged(h.parameters()).state_dict()["tag"] == 1
    optimizer = trained("Momentum")
    optimizer.state["epoch"] = 3
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state["epoch"] == 3


def test_version_1_bytes_keep_their_meaning():
    def block(*codes):
        return torch.tensor([*codes, *[0] * (4096 - len(codes))], dtype=torch.uint8)

    def header(value):
        return torch.full((128,), value, dtype=torch.bfloat16)

    def pairs(low, high, count):
        return torch.tensor([[low, high]] * count, dtype=torch.uint8)

    adam = {
        "step": torch.tensor(1.0),
        "exp_avg_sq_log8_code": block(255, 223, 0),
        "exp_avg_sq_log8_header": pairs(0x80, 0x40, 128),  # code 255 is 4; 32 codes an octave
        "exp_avg_ratio8_code": block(130, 128, 128),
        "exp_avg_ratio8_header": header(0.25),
    }
    sgd = {
        "momentum_buffer_float8_code": block(8, 128 + 17, 0),
        "momentum_buffer_float8_header": header(0.5),
        "weight_remainder": pairs(0, 0xC0, 4096),
    }
    decoded = {}
    for cls, state in ((fusedopt.Adam, adam), (fusedopt.Momentum, sgd)):
        weight = torch.ones(4096, dtype=torch.bfloat16)
        optimizer = cls([weight], state_dtype=torch.int8, master_weights=True)
        assert optimizer.state_dict()["param_groups"][0]["storage_version"] == 1
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state}})
        decoded |= optimizer.export_state_dict()["state"][0]
    assert decoded["exp_avg_sq"][:3].tolist() == [4, 2, 0]
    assert decoded["exp_avg"][:3].tolist() == [1, 0, 0]
    assert decoded["momentum_buffer"][:3].tolist() == [0.5, -1.75, 0]
    assert optimizer.master_weight(weight)[0] == 1 - 2**-10
