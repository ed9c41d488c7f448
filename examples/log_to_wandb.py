"""Log metrics and mask overlays to Weights & Biases.

Usage: python examples/log_to_wandb.py DIRECTORY

The overlays show your frames. With WANDB_MODE=offline nothing leaves the machine.
"""

import sys

import pytorch_lightning as pl
from pytorch_lightning.loggers import WandbLogger

import surgseg

trainer = pl.Trainer(max_epochs=2, logger=WandbLogger(project="surgseg"), callbacks=[surgseg.models.LogOverlays()])
trainer.fit(surgseg.create_model("deeplabv3plus.instruments"), surgseg.data.FolderDataModule(sys.argv[1]))
print("logged to", trainer.logger.experiment.dir)
