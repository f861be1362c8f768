"""estune for PyTorch: `opt = estune.torch.wrap(torch.optim.AdamW(model.parameters()), total_steps=2000)`."""

from estune.torch._optimizer import TunedOptimizer
from estune.torch._sampler import BatchSampler
from estune.torch._wrap import wrap

__all__ = ["BatchSampler", "TunedOptimizer", "wrap"]
