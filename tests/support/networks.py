"""Networks as a user would write them."""

import torch
from torch import nn


def plain(shape, outputs):
    return nn.Sequential(nn.Linear(shape[0], 6), nn.Tanh(), nn.Linear(6, outputs))


def normed(shape, outputs):
    return nn.Sequential(nn.BatchNorm1d(shape[0]), nn.Linear(shape[0], outputs))


class Awkward(nn.Module):
    """Frozen and tied weights, a counter that is rebound, a constant mask, and a branch for rare rows."""

    def __init__(self, shape, outputs, norm=True):
        super().__init__()
        self.frozen = nn.Linear(shape[0], 6).requires_grad_(False)
        self.first, self.second, self.rare = (nn.Linear(6, 6) for _ in range(3))
        self.second.weight = self.first.weight
        self.norm, self.drop = (nn.BatchNorm1d(6), nn.Dropout(0.2)) if norm else (nn.Identity(), nn.Identity())
        self.last = nn.Linear(6, outputs)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("floor", torch.tensor([-torch.inf, 0.1]))

    def forward(self, x):
        if self.training:
            self.calls = self.calls + 1
        hidden = self.second(self.drop(self.norm(self.first(self.frozen(x / 10)))).tanh())
        if (is_rare := x[:, :1] > 50).any():
            hidden = torch.where(is_rare, self.rare(hidden), hidden)
        return self.last(hidden.maximum(self.floor[0]))


def awkward_but_steady(shape, outputs):
    return Awkward(shape, outputs, norm=False)


def smoothed(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, label_smoothing=0.2)


def rmsprop(module):
    first, *rest = (parameter for parameter in module.parameters() if parameter.requires_grad)
    return torch.optim.RMSprop([{"params": [first], "lr": 0.02}, {"params": rest}], lr=0.005, momentum=0.5)
