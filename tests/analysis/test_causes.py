"""The earlier line that is the real mistake, marked `# cause`, is among the related nodes."""

from math import inf

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fxdebug
from tests.analysis.asking import ids, related_lines, x

FORWARD, BACKWARD = [], []


def forward(case):
    FORWARD.append(case)


def backward(case):
    BACKWARD.append(case)


def dense(tensor, outputs, inputs=None):
    return F.linear(tensor, nn.Parameter(torch.rand(outputs, inputs or tensor.shape[-1])))


def wander(tensor):
    """Several ops that change nothing of note."""
    tensor = F.dropout(tensor.tanh() * 2, 0.0)
    tensor = tensor.transpose(0, -1).contiguous()
    tensor = tensor.unsqueeze(1).clone()
    tensor = tensor[:, 0].transpose(0, -1)
    return tensor + 1


@forward
def gate_of_the_wrong_width(a):
    gate = F.linear(a, nn.Parameter(x(5, 6)))  # cause
    return wander(gate) * wander(dense(a, 8))


@forward
def narrow_keys_behind_the_heads(a):
    query = dense(a, 8).view(2, 4, 2, -1).transpose(1, 2)
    key = F.linear(a, nn.Parameter(x(6, 6)))  # cause
    key = key.view(2, 4, 2, -1)
    key = key.transpose(1, 2)
    return query @ key.transpose(-1, -2)


@forward
def key_heads_behind_a_cache_and_their_repeat(a):
    key = F.linear(a, nn.Parameter(x(6, 6)))  # cause
    key = key.view(2, 4, -1, 2).transpose(1, 2)
    key = torch.cat([torch.tensor([]), wander(key)], -2)
    key = key[:, :, None].expand(-1, -1, 2, -1, -1)
    key = key.reshape(2, -1, 4, 2)
    return dense(a, 8).view(2, 4, 4, 2).transpose(1, 2) @ key.mT


@forward
def piece_of_a_projection_that_is_too_wide(a):
    packed = F.linear(a, nn.Parameter(x(16, 6)))  # cause
    _, gate = packed.chunk(2, -1)
    return a * wander(gate)


@forward
def transposed_and_not_back(a):
    channels_first = a.transpose(1, 2)  # cause
    mixed = F.conv1d(channels_first, nn.Parameter(x(6, 6, 1)))
    return F.layer_norm(mixed.relu(), [6])


@forward
def convolution_without_padding(a):
    shrunk = F.conv1d(a, nn.Parameter(x(4, 4, 3)))  # cause
    return a + wander(F.conv1d(shrunk, nn.Parameter(x(4, 4, 1))))


@forward
def mean_that_forgot_keepdim(a):
    centre = a.mean(-1)  # cause
    return a - wander(centre)


@forward
def mask_without_its_last_axis(a):
    keep = ids(2, 4) == 0  # cause
    return a * keep.float()


@forward
def squeeze_of_a_batch_of_one(a):
    pooled = a[:1].mean(1, keepdim=True)
    pooled = pooled.squeeze()  # cause
    return torch.cat([dense(pooled, 3).relu(), x(1, 2)], 1)


@forward
def features_joined_along_the_batch(a):
    both = torch.cat([a, a])  # cause
    return dense(wander(both), 3, inputs=12)


@forward
def batch_lost_in_a_view(a):
    rows = a.view(-1, 12)  # cause
    return F.cross_entropy(dense(wander(rows), 3), ids(2))


@forward
def logits_shifted_but_not_labels(a):
    logits = dense(a, 3)[:, :-1]  # cause
    flat = logits.reshape(-1, 3)
    return F.cross_entropy(flat, ids(2, 4).view(-1))


@forward
def pooled_over_the_wrong_axis(a):
    pooled = a.mean(-1)  # cause
    return dense(wander(pooled), 3, inputs=6)


@forward
def last_step_of_the_wrong_axis(a):
    last = a[-1]  # cause
    return F.cross_entropy(dense(last.relu(), 3), ids(2))


@forward
def both_directions_of_a_recurrent_layer(a):
    states, _ = nn.GRU(6, 3, bidirectional=True, batch_first=True)(a)  # cause
    return dense(states[:, -1], 2, inputs=3)


@forward
def positions_cut_to_another_length(a):
    table = x(1, 3, 6)[:, :4] * 2
    positions = torch.arange(3)  # cause
    return a + F.embedding(positions, table[0])


@forward
def einsum_with_a_narrow_operand(a):
    other = F.linear(a, nn.Parameter(x(5, 6)))  # cause
    return torch.einsum("bid,bjd->bij", a, wander(other))


@forward
def causal_mask_of_another_length(a):
    mask = torch.ones(3, 3)  # cause
    mask = mask.tril()
    mask = mask == 0
    return (a @ a.mT).masked_fill(mask[None], -inf)


@forward
def labels_turned_to_floats(a):
    labels = ids(2) / 1  # cause
    return F.cross_entropy(a[:, 0], labels.clamp(0, 3).view(-1))


@forward
def half_met_a_float_table(a):
    table = torch.arange(6).float()  # cause
    mixed = a.half() + wander(table)
    return F.linear(wander(mixed), nn.Parameter(x(2, 6).half()))


@forward
def one_hot_left_as_integers(a):
    hot = F.one_hot(ids(2), 6)  # cause
    return dense(hot.view(2, 1, 6), 2)


@forward
def positions_counted_from_one(a):
    positions = torch.arange(4) + 1  # cause
    positions = positions.unsqueeze(0)
    return F.embedding(positions.expand(2, -1).long(), a[0])


@forward
def too_few_classes(a):
    logits = F.linear(a[:, 0], nn.Parameter(x(3, 6)))  # cause
    return F.cross_entropy(wander(logits), ids(2) + 3)


@forward
def own_check_of_a_width(a):
    hidden = F.linear(a, nn.Parameter(x(5, 6)))  # cause
    hidden = wander(hidden)
    if hidden.size(-1) != 6:
        raise ValueError(f"expected 6 features, got {hidden.size(-1)}")


@forward
def own_check_of_a_rank(a):
    hidden = a.sum(1)  # cause
    hidden = dense(hidden, 3).relu()
    if hidden.ndim != 3:
        raise ValueError("expected a 3D input")


@forward
def attention_pair_used_as_a_tensor(a):
    mixed = nn.MultiheadAttention(6, 2, batch_first=True)(a, a, a)  # cause
    return a + mixed


@forward
def scale_that_was_never_made_positive(a):
    scale = a - 2  # cause
    return torch.distributions.Normal(a, scale)


@forward
def vector_zeroed_before_its_norm(a):
    hidden = (-a).relu()  # cause
    length = hidden.square().sum(-1, keepdim=True).sqrt()
    return hidden / length


@forward
def entropy_of_a_zero(a):
    chances = (a * torch.arange(6) * 200).softmax(-1)
    logs = chances.log()  # cause
    return (chances * logs).sum()


@forward
def mask_with_the_wrong_polarity(a):
    padding = ids(2, 4) == 0  # cause
    scores = (a @ a.mT).masked_fill(padding[:, None], -inf)
    return (scores / 2).softmax(-1)


@forward
def variance_from_two_moments(a):
    variance = a.mean(-1) - (a + 1e-3).mean(-1)  # cause
    return (variance + 1e-9).view(-1).sqrt()


@forward
def no_positive_in_the_batch(a):
    positive = ids(2) > 0  # cause
    chosen = a[positive]
    return chosen.square().mean()


@backward
def distance_of_a_point_to_itself(a):
    gaps = a[:, None] - a[:, :, None]  # cause
    squares = gaps.square().sum(-1)
    return squares.sqrt()


@backward
def quotient_hidden_by_where(a):
    total = (a - 1).sum(-1, keepdim=True)
    share = a / total
    return torch.where(total > 0, share, 0)  # cause


@backward
def zero_behind_the_hidden_quotient(a):
    total = (a - 1).sum(-1, keepdim=True)  # cause
    return (a / total).nan_to_num(0, 0)


@backward
def saved_result_written_through_a_view(a):
    gates = a.sigmoid()
    first = gates[:, 0]
    first *= 2  # cause
    return gates


@pytest.mark.parametrize("case", FORWARD + BACKWARD, ids=lambda case: case.__name__)
def test_the_cause_is_related(case):
    lines = related_lines(case, x(2, 4, 6).requires_grad_(), backward=case in BACKWARD)
    assert any(line.endswith("# cause") for line in lines)
    assert len(lines) <= 5


def test_the_red_node_is_never_related_to_itself():
    failure = fxdebug.record(lambda a: a.log(), (-x(2),)).failure
    assert failure.node not in failure.related
