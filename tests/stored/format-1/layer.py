import torch
from gain import GAIN


class Layer(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)

    def forward(self, x):
        return GAIN * self.linear(x).cumsum(1)
