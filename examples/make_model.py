"""Write examples/model.pt, the small checkpoint that the examples and docs read. Needs torch."""

from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

torch.manual_seed(0)
layers = OrderedDict(
    embed=nn.Embedding(100, 16),
    hidden=nn.Linear(16, 32),
    norm=nn.BatchNorm1d(32),
    head=nn.Linear(32, 10, dtype=torch.bfloat16),
)
torch.save(nn.Sequential(layers).state_dict(), Path(__file__).with_name("model.pt"))
