"""Fine-tune on a directory with images/ and binary masks/.

Usage: python examples/fine_tune.py DIRECTORY
"""

import sys

import pytorch_lightning as pl

import surgseg

model = surgseg.create_model("deeplabv3plus.instruments")
trainer = pl.Trainer(max_epochs=20)
trainer.fit(model, surgseg.data.FolderDataModule(sys.argv[1]))
model.save_pretrained("my_model")
print("validation IoU:", float(trainer.callback_metrics["val/iou"]))
