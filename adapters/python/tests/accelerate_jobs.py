import torch
from accelerate import Accelerator
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset
from trainers import network, noisy_rows

from estune.torch import wrap


class Job:
    """Accelerate's usual loop."""

    def __init__(self, loader=None, *, wrap_first=True, accumulation=1, scaler=None, **options):
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
        self.accelerator.scaler = scaler  # Accelerate makes one only on an accelerator.
        model, self.rows = network(), []
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer = wrap(optimizer, **options) if wrap_first else optimizer
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        loader = DataLoader(TensorDataset(*noisy_rows()), 5) if loader is None else loader
        self.model, optimizer, self.loader, self.scheduler = self.accelerator.prepare(
            model, optimizer, loader, scheduler
        )
        self.optimizer = optimizer if wrap_first else wrap(optimizer, **options)

    def train(self, epochs):
        for _ in range(epochs):
            for row, x, y in self.loader:
                with self.accelerator.accumulate(self.model):
                    self.rows += row.tolist()
                    self.accelerator.backward(mse_loss(self.model(x), y))
                    self.optimizer.step()
                    self.scheduler.step()
                    self.optimizer.zero_grad()
