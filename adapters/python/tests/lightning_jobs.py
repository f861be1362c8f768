import lightning
import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset
from trainers import ROWS, network, noisy_rows

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
QUIET |= {"accelerator": "cpu"}


class Regression(lightning.LightningModule):
    def __init__(self, batch_size=4):
        super().__init__()
        self.batch_size = batch_size
        self.net, self.rows, self.validations = network(), [], []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        self.rows += batch[0].tolist()
        return mse_loss(self(batch[1]), batch[2])

    def validation_step(self, batch, _):
        self.validations.append(mse_loss(self(batch[1]), batch[2]).item())
        self.log("val_loss", self.validations[-1])

    def configure_optimizers(self):
        groups = [{"params": self.net[0].parameters(), "lr": 0.01}, {"params": self.net[3].parameters(), "lr": 0.02}]
        optimizer = torch.optim.AdamW(groups)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self):
        return DataLoader(TensorDataset(*noisy_rows()), self.batch_size)

    def val_dataloader(self):
        return DataLoader(TensorDataset(*noisy_rows()), ROWS)


def trainer_with(*callbacks, **arguments):
    arguments = QUIET | {"num_sanity_val_steps": 0} | arguments
    return lightning.Trainer(callbacks=list(callbacks), **arguments)


def fit(*callbacks, module=None, resume=None, **arguments):
    module = Regression() if module is None else module
    trainer_with(*callbacks, **arguments).fit(module, ckpt_path=resume)
    return module
