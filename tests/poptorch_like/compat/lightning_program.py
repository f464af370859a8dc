"""Fits a model with Lightning 1.9's IPU strategy, and compares it with Lightning on the CPU."""

import copy
import tempfile

import pytorch_lightning as pl
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        self.validation_losses = []

    def training_step(self, batch, _):
        x, labels = batch
        return nn.functional.cross_entropy(self.net(x), labels)

    validation_step = training_step

    def validation_epoch_end(self, losses):
        self.validation_losses.append(torch.stack(losses).mean())

    def predict_step(self, batch, _):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(model, batch_size, folder, **how):
    trainer = pl.Trainer(
        max_epochs=3, logger=False, enable_progress_bar=False, default_root_dir=folder, **how
    )
    loader = DataLoader(DATA, batch_size)
    trainer.fit(model, loader, loader)
    saved = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    predictions = torch.cat(trainer.predict(model, loader))
    return model.state_dict(), saved.state_dict(), model.validation_losses[1:], predictions


torch.manual_seed(0)
DATA, first = TensorDataset(torch.randn(32, 4), torch.randint(3, (32,))), Classifier()
with tempfile.TemporaryDirectory() as folder:
    expected = fit(copy.deepcopy(first), 8, f"{folder}/cpu", accelerator="cpu")
    for devices, accumulation in ((1, 1), (2, 2)):
        how = {"accelerator": "ipu", "devices": devices, "accumulate_grad_batches": accumulation}
        micro_batch = 8 // devices // accumulation
        assert_close(fit(copy.deepcopy(first), micro_batch, f"{folder}/{devices}", **how), expected)
