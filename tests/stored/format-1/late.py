import torch


class Late(torch.nn.Module):
    """Sees the next step only once it has been trained."""

    def __init__(self, width):
        super().__init__()
        self.taps = torch.nn.Parameter(torch.tensor([1.0, 0.0]))

    def forward(self, x):
        return self.taps[0] * x + self.taps[1] * x.roll(-1, 1)
