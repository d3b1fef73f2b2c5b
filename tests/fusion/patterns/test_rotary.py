"""Rotary embedding is found however it is written, and what only resembles it is left alone."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedopt
from fusedopt.fusion.findings import ROTARY
from fusedopt.fusion.runtime.rotary.sites import Site
from tests.fusion import compare
from tests.nn import oracle

WIDTH, HALF = 16, 8


def rotate_half(x):
    low, high = x.chunk(2, dim=-1)
    return torch.cat((-high, low), dim=-1)


def rotate_pairs(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)


def one(x, cos, sin):
    return x * cos + rotate_half(x) * sin


def both(q, k, cos, sin, dim=0):
    cos, sin = cos.unsqueeze(dim), sin.unsqueeze(dim).to(torch.promote_types(q.dtype, sin.dtype))
    return one(q, cos, sin), one(k, cos, sin)


def in_a_helper(self, q, k, cos, sin):
    q, k = both(q, k, cos, sin)
    return q, k


def one_at_a_time(self, q, k, cos, sin):
    return one(q, cos, sin), one(x=k, sin=sin, cos=cos)


def inline(self, q, k, cos, sin):
    low, high = q[..., :HALF], q[..., HALF:]
    q = torch.cat([-high, low], -1) * sin + cos * q
    return q, k.float().mul(cos).add(rotate_half(k.float()) * sin).type_as(k)


def direct(x, cos, sin):
    low, high = x.split(x.size(-1) // 2, 3)
    return torch.cat([low * cos + high * sin, high * cos - low * sin], 3)


def backwards_with_half_tables(self, q, k, cos, sin):
    cos, sin = cos[:, :HALF], sin[:, :HALF]
    return direct(q, cos, sin), direct(k, cos, sin)


def repeated(x, cos, sin):
    def widened(table):
        return table[..., : table.shape[-1] // 2].repeat_interleave(2, -1)

    return x * widened(cos) + rotate_pairs(x) * widened(sin)


def interleaved(self, q, k, cos, sin):
    return repeated(q, cos, sin), repeated(k, cos, sin)


def stacked(self, q, k, cos, sin):
    pairs, cos, sin = q.reshape(*q.shape[:-1], -1, 2), cos[:, ::2], sin[:, ::2]
    real, imaginary = pairs.unbind(-1)
    q = torch.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], -1)
    return q.flatten(-2), k


def by_complex_numbers(self, q, k, cos, sin):
    turns = torch.complex(cos[:, :HALF], sin[:, :HALF])
    q_pairs = torch.view_as_complex(q.float().reshape(*q.shape[:-1], -1, 2))
    k_pairs = torch.view_as_complex(k.float().unflatten(-1, (-1, 2)))
    q = torch.view_as_real(q_pairs * turns).flatten(3).type_as(q)
    return q, torch.view_as_real(turns * k_pairs).flatten(3)


def with_matrices(x, matrices):
    pairs = x.reshape(*x.shape[:-1], -1, 1, 2)
    return (matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]).reshape(x.shape)


def by_matrices(self, q, k, cos, sin):
    matrices = torch.cat([cos, sin], -1).view(-1, HALF, 2, 2)
    return with_matrices(q, matrices), with_matrices(k, matrices)


def summed(x, matrices):
    with torch.autocast("cpu", enabled=False):
        return (matrices * x.reshape(*x.shape[:-1], -1, 1, 2)).sum(-1).flatten(3)


def by_an_imported_sum(self, q, k, cos, sin):
    from tests.fusion.patterns.test_rotary import summed as rotate

    return rotate(q, torch.cat([cos, sin], -1).view(-1, HALF, 2, 2)), k


def partial_outside(self, q, k, cos, sin):
    q_turned, q_rest = q[..., : self.middle], q[..., self.middle :]
    k_turned, k_rest = k.split(self.middle, -1)
    q_turned, k_turned = both(q_turned, k_turned, cos[:, :HALF], sin[:, :HALF])
    return torch.cat((q_turned, q_rest), -1), torch.cat((k_turned, k_rest), -1)


def last_of(x, cos, sin):
    rest, turned = x.split([x.shape[-1] - cos.shape[-1], cos.shape[-1]], -1)
    return torch.cat([rest, one(turned, cos, sin)], -1)


def partial_inside(self, q, k, cos, sin):
    return last_of(q, cos[:, :4], sin[:, :4]), last_of(k, cos[:, :4], sin[:, :4])


def after_a_class_token(self, q, k, cos, sin):
    return torch.cat([q[:, :, :2], one(q[:, :, 2:], cos[2:], sin[2:])], 2), k


def from_angles(x, angles, positions):
    angles = angles[positions] * 2
    return x * angles.cos() + rotate_half(x) * angles.sin()


def with_tables_made_inside(self, q, k, cos, sin):
    positions = torch.arange(len(cos), device=cos.device).flip(0)
    return from_angles(q, cos, positions), k


def by_methods(self, q, k, cos, sin):
    return q * cos + self.swap(q) * sin, k * cos + self.swap_statically(k) * sin


def by_a_local_function(self, q, k, cos, sin):
    def rotate(x: torch.Tensor, cos, sin):
        out = torch.empty_like(x)
        out[..., ::2] = x[..., ::2] * cos[..., ::2] - x[..., 1::2] * sin[..., 1::2]
        out[..., 1::2] = x[..., ::2] * sin[..., 1::2] + x[..., 1::2] * cos[..., ::2]
        return out

    return rotate(q, cos, sin), rotate(k, cos, sin)


def in_a_branch(self, q, k, cos, sin):
    q, k = self.q_norm(q), self.k_norm(k)
    if cos is not None:
        q, k = both(q, k, cos, sin)
    return q, k


def with_a_visible_intermediate(self, q, k, cos, sin):
    swapped = rotate_half(q)
    return q * cos + swapped * sin, swapped


def between_other_work(self, q, k, cos, sin):
    q = one(q, cos, sin)
    cos = cos.mul_(2)
    return q, one(k, cos.clone(), sin)


def after_norms(self, q, k, cos, sin):
    q = self.q_norm(q.transpose(1, 2)).transpose(1, 2)
    k = self.k_norm(k.transpose(1, 2)).transpose(1, 2)
    return both(q, k, cos, sin)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.middle, self.project = HALF, nn.Linear(6, 4 * WIDTH)
        self.q_norm, self.k_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH, eps=0.1)

    def forward(self, x, cos, sin):
        q, k = self.project(x).unflatten(-1, (4, WIDTH)).transpose(1, 2).split([3, 1], 1)
        return self.rotate(q, k, cos, sin)

    def swap(self, x):
        return torch.cat([-x[..., self.middle :], x[..., : self.middle]], -1)

    @staticmethod
    def swap_statically(x):
        return rotate_pairs(x)


def attention(rotate, **members):
    return compare.shaken(type("Attention", (Attention,), {"rotate": rotate, **members})())


def inputs(batch=2, length=5, device="cpu"):
    return [
        torch.randn(batch, length, 6, device=device),
        *torch.randn(2, length, WIDTH, device=device),
    ]


def assert_alike(model, twin, given):
    compare.assert_same_step(model, twin, given)
    layouts = [
        [oracle.strides_that_matter(y) for y in m(*compare.moved(given))] for m in (model, twin)
    ]
    assert layouts[0] == layouts[1]


LAUNCHES = {
    **dict.fromkeys([in_a_helper, one_at_a_time, inline, backwards_with_half_tables], 1),
    **dict.fromkeys([interleaved, stacked, by_complex_numbers, by_matrices, partial_outside], 1),
    **dict.fromkeys([partial_inside, after_a_class_token, with_tables_made_inside], 1),
    **dict.fromkeys([by_a_local_function, in_a_branch, with_a_visible_intermediate], 1),
    by_an_imported_sum: 1,
    after_norms: 1,
    by_methods: 2,
}


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rotate", LAUNCHES, ids=lambda function: function.__name__)
def test_each_spelling_runs_on_the_operator(rotate, references, launched):
    model = attention(rotate)
    twin = copy.deepcopy(model)
    report = fusedopt.fuse(twin)
    assert any(ROTARY in label for label in report.fused[""]) and not report.missed
    for sizes in ((2, 5), (1, 4), (3, 16)):
        launched.clear()
        assert_alike(model, twin, inputs(*sizes))
        assert launched["rotary"] == 2 * LAUNCHES[rotate]
        assert not any("norm" in name for name in launched)


@pytest.mark.parametrize("rotate", [by_matrices, after_a_class_token, by_complex_numbers])
def test_the_kernel_takes_the_forms_that_only_fuse_makes(rotate, device, kernels):
    result = fusedopt.verify(attention(rotate).to(device), *inputs(device=device))
    assert result and "rotary" in result.kernels[""] and not result.in_torch


@pytest.mark.cpu_only
def test_a_write_between_two_rotations_stays_between_them(references, launched):
    model, given = attention(between_other_work), inputs()
    with torch.no_grad():
        got = compare.fused_copy(model)(*compare.moved(given))
        torch.testing.assert_close(got, model(*given))
    assert launched["rotary"] == 2


def swapped_along_positions(self, q, k, cos, sin):
    return q * cos + torch.cat([-q[:, :, 2:], q[:, :, :2]], 2) * sin, k


def uneven_halves(self, q, k, cos, sin):
    return q * cos + torch.cat([-q[..., 3:], q[..., :3]], -1) * sin, k


def learned_angles(self, q, k, cos, sin):
    return one(q, cos, self.q_norm.weight), k


@pytest.mark.cpu_only
@pytest.mark.parametrize("rotate", [swapped_along_positions, uneven_halves, learned_angles])
def test_what_turns_out_to_be_something_else_runs_as_written_and_warns(
    rotate, references, launched
):
    model = attention(rotate)
    with pytest.warns(UserWarning, match="leaves this rotary embedding to PyTorch"):
        assert_alike(model, compare.fused_copy(model), inputs())
    assert not launched["rotary"]


CALLS = []


def rotate_and_count(x, cos, sin):
    CALLS.append(1)
    return one(x, cos, sin)


def with_a_side_effect(self, q, k, cos, sin):
    return rotate_and_count(q, cos, sin), k


@pytest.mark.cpu_only
def test_a_helper_with_a_side_effect_is_a_miss(references):
    model = attention(with_a_side_effect)
    report = fusedopt.fuse(model)
    assert [miss.what for miss in report.missed[""]] == [ROTARY] and ROTARY not in str(report.fused)
    CALLS.clear()
    model(*inputs())
    assert CALLS == [1]


@pytest.mark.cpu_only
def test_settings_hooks_and_errors_take_effect(references, launched):
    model = attention(after_norms)
    twin = compare.fused_copy(model)
    for each in (model, twin):
        each.q_norm.eps = 0.5
    assert_alike(model, twin, inputs())
    for each in (model, twin):
        each.k_norm.register_forward_hook(lambda module, given, result: result * 2)
    launched.clear()
    assert_alike(model, twin, inputs())
    assert launched["rotary"] == 2
    x, cos, sin = inputs()
    oracle.assert_raises_like(twin, model, x, cos[:3], sin)
    assert_alike(model, twin, [x[:0], cos, sin])


@pytest.mark.cpu_only
def test_the_first_call_may_be_in_inference_mode_or_in_a_checkpoint(references, launched):
    model = attention(interleaved)
    twin, given = compare.fused_copy(model), inputs(length=7)
    with torch.inference_mode():
        torch.testing.assert_close(twin(*given), model(*given))
    for each in (model, twin):
        sum(y.square().sum() for y in checkpoint(each, *given, use_reentrant=False)).backward()
    torch.testing.assert_close(twin.project.weight.grad, model.project.weight.grad)
    assert launched["rotary"] == 3


def attends(self, q, k, cos, sin):
    q, k = both(q, k, cos, sin)
    return F.scaled_dot_product_attention(q, k, k, enable_gqa=True), k


@pytest.mark.cpu_only
def test_only_what_attention_alone_reads_is_written_in_16_bits(references):
    model, given = compare.fused_copy(attention(attends)), inputs()
    with torch.autocast("cpu"), compare.Calls(F.scaled_dot_product_attention) as calls:
        model(*given)
    assert [x.dtype for x in calls.arguments[0][:2]] == [torch.bfloat16, torch.float32]


def only_if_short(x, cos, sin):
    return one(x, cos, sin if x.shape[2] < 9 else -sin)


def by_length(self, q, k, cos, sin):
    return only_if_short(q, cos, sin), k


@pytest.mark.cpu_only
@pytest.mark.parametrize(("rotate", "recordings"), [(after_norms, 3), (by_length, 5)])
def test_new_sizes_are_not_recorded_again_unless_the_code_reads_them(
    rotate, recordings, references
):
    model = attention(rotate)
    twin = compare.fused_copy(model)
    with mock.patch.object(Site, "_record", autospec=True, side_effect=Site._record) as record:
        for sizes in ((6, 7), (6, 8), (6, 11), (7, 9), (9, 12)):
            assert_alike(model, twin, inputs(*sizes))
    assert record.call_count <= recordings
    x, cos, sin = inputs(6, 13)
    oracle.assert_raises_like(twin, model, x, cos[:10], sin[:10])


@pytest.mark.cpu_only
def test_the_norms_still_run_where_the_rotation_is_skipped(references, launched):
    model, (x, _, _) = attention(in_a_branch), inputs()
    assert_alike(model, compare.fused_copy(model), [x, None, None])
    assert not launched["rotary"]


def moving(x, cos, sin):
    return one(x, cos.to(x.device), sin.to(x))


def with_tables_on_the_cpu(self, q, k, cos, sin):
    return moving(q, cos, sin), k


@pytest.mark.gpu
@pytest.mark.filterwarnings("error")
def test_tables_may_be_moved_and_float64_runs_as_written(kernels):
    model, (x, cos, sin) = attention(with_tables_on_the_cpu).cuda(), inputs()
    result = fusedopt.verify(model, x.cuda(), cos, sin)
    assert result and result.kernels == {"": ["rotary"]}
    result = fusedopt.verify(model.double(), x.cuda().double(), cos, sin)
    assert result and not result.kernels


class Processor:
    def __call__(self, attention, q, k, tables=None):
        if tables is not None:
            q, k = both(q, k, *tables)
        return q, k


def delegating(self, q, k, cos, sin):
    return self.processor(self, q, k, (cos, sin))


@pytest.mark.cpu_only
def test_a_processor_is_followed_for_as_long_as_it_stays(references, launched):
    model = attention(delegating)
    model.processor = Processor()
    twin = copy.deepcopy(model)
    assert ROTARY in fusedopt.fuse(twin).fused[""]
    assert_alike(model, twin, inputs())
    model.processor = twin.processor = lambda attention, q, k, tables: (k, q)
    assert_alike(model, twin, inputs())
    assert launched["rotary"] == 2


def from_a_cache(x, tables):
    return one(x, tables[0], tables[1])


def cached(self, q, k, tables, _):
    return from_a_cache(q, tables), k


def first_tokens(x, cos, sin):
    return one(x.chunk(2, dim=2)[0], cos.chunk(2)[0], sin.chunk(2)[0])


def halved(self, q, k, cos, sin):
    return first_tokens(q, cos, sin), k


@pytest.mark.cpu_only
def test_a_recipe_is_not_shared_where_a_stride_or_a_length_shapes_it(references):
    (model, other), x = (attention(cached), attention(halved)), torch.randn(7, 14, 6)
    twin, other_twin = map(compare.fused_copy, (model, other))
    for length, room in ((9, 20), (10, 20), (14, 20), (14, 40)):
        tables = torch.randn(2, room, WIDTH)[:, :length]
        given = x[:, :length], tables, None
        torch.testing.assert_close(twin(*given), model(*given))
        torch.testing.assert_close(other_twin(given[0], *tables), other(given[0], *tables))


def at_positions(x, table, positions):
    return one(x, table[positions - 100], table[positions - 99])


def indexed(self, q, k, table, positions):
    return at_positions(q, table, positions), k


def some_tokens(x, table, keep):
    return one(x[:, :, keep], table[keep], table[keep])


def masked(self, q, k, table, keep):
    return some_tokens(q, table, keep), k


@pytest.mark.cpu_only
def test_indices_are_real_when_recorded_and_a_mask_runs_as_written(references, launched):
    x, table, _ = inputs()
    model = attention(indexed)
    assert_alike(
        model, compare.fused_copy(model), [x, table, torch.tensor([100, 103, 101, 100, 102])]
    )
    model = attention(masked)
    with pytest.warns(UserWarning, match="values"):
        assert_alike(model, compare.fused_copy(model), [x, table, torch.arange(5) > 1])
    assert launched["rotary"] == 2


def rolled(self, q, k, cos, sin):
    return q * cos + q.roll(HALF, dims=-1) * sin, k


def shifted_and_mixed_up(self, q, k, cos, sin):
    return q * cos + q.roll(-1, 2) * sin, k * cos + k.flip(0) * sin


@pytest.mark.cpu_only
@pytest.mark.parametrize("rotate", [rolled, shifted_and_mixed_up])
def test_only_a_roll_along_the_head_is_a_rotation(rotate, references, launched):
    model = attention(rotate)
    twin = copy.deepcopy(model)
    claimed = ROTARY in str(fusedopt.fuse(twin))
    assert_alike(model, twin, inputs())
    assert claimed == bool(launched["rotary"]) == (rotate is rolled)


def apart(self, q, k, cos, sin):
    return both(q, k.detach(), cos, sin)


@pytest.mark.cpu_only
def test_a_frozen_input_gives_a_result_with_no_gradient(references):
    results = compare.fused_copy(attention(apart))(*inputs())
    assert [y.requires_grad for y in results] == [True, False]
