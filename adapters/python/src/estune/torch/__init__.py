"""estune for PyTorch: `opt = estune.torch.wrap(torch.optim.AdamW(model.parameters()), total_steps=2000)`."""

from estune.torch._optimizer import TunedOptimizer, wrap
from estune.torch._sampler import BatchSampler

__all__ = ["BatchSampler", "TunedOptimizer", "wrap"]
