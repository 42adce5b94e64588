"""Small convolutional nets with random weights, and inputs for them."""

import torch
from torch import nn


def images(count, size=32, channels=3, seed=0):
    return torch.randn(count, channels, size, size, generator=torch.Generator().manual_seed(seed))


class Call(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(x)


def unit(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.Identity):
    conv, norm = (
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    )
    nn.init.kaiming_normal_(conv.weight)
    norm.running_mean.normal_(0, 0.2)
    norm.running_var.uniform_(0.7, 1.4)
    return nn.Sequential(conv, norm, activation())


class Residual(nn.Module):
    def __init__(self, main, shortcut, after):
        super().__init__()
        self.main, self.shortcut, self.after = nn.Sequential(*main), shortcut, after

    def forward(self, x):
        return self.after(self.main(x) + self.shortcut(x))


class Excite(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, 8, 1), nn.ReLU(), nn.Conv2d(8, width, 1), nn.Hardsigmoid()
        )

    def forward(self, x):
        return x * self.gate(x)


class Net(nn.Module):
    def __init__(self, width, *body):
        super().__init__()
        self.body, self.head = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten()), nn.Linear(width, 40)

    def forward(self, x):
        return self.head(self.body(x))


class ResNet(Net):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(
            80,
            unit(3, 24, 7, 2, activation=nn.ReLU),
            nn.MaxPool2d(3, 2, 1),
            Residual([unit(24, 16, 3, 2, activation=nn.ReLU), unit(16, 80)], unit(24, 80, 1, 2), nn.ReLU(inplace=True)),
            Residual([unit(80, 64, activation=nn.ReLU), unit(64, 80, 3)], nn.Identity(), nn.ReLU()),
        )


class MobileNet(Net):
    def __init__(self):
        torch.manual_seed(0)
        first = [unit(16, 72, activation=nn.ReLU6), unit(72, 72, 3, groups=72, activation=nn.ReLU6), unit(72, 16)]
        second = [unit(16, 64, activation=nn.Hardswish), unit(64, 64, 5, 2, 64, nn.SiLU), Excite(64), unit(64, 24)]
        super().__init__(
            24, unit(3, 16, 3, 2, activation=nn.Hardswish), Residual(first, nn.Identity(), nn.Identity()), *second
        )


class TiedTable(nn.Module):
    """A table's rows, and a head that shares its weights, as a language model's does."""

    ROWS = 2000

    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(self.ROWS, width), nn.Linear(width, self.ROWS, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        rows = self.table(ids)
        return rows, self.head(rows.tanh())
