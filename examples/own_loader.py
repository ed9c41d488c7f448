"""Fine-tune with your own data set, loss and callback.

Usage: python examples/own_loader.py DIRECTORY

DIRECTORY has images/ and masks/ of one size. A mask has 1 for the shaft and 2 for the jaws.
"""

import sys
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import segmentation_models_pytorch as smp
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import surgseg


class FrameDataset(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        mask = Image.open(path.parents[1] / "masks" / f"{path.stem}.png")
        return {"image": np.array(Image.open(path).convert("RGB")), "mask": np.array(mask)}


paths = sorted(Path(sys.argv[1], "images").iterdir())
split = len(paths) * 4 // 5
train_loader = DataLoader(FrameDataset(paths[:split]), batch_size=2, shuffle=True)
val_loader = DataLoader(FrameDataset(paths[split:]))

loss = smp.losses.DiceLoss("multilabel")
model = surgseg.create_model("deeplabv3plus.instruments", classes=["shaft", "jaws"], loss=loss)
best = pl.callbacks.ModelCheckpoint(monitor="val/iou", mode="max")
pl.Trainer(max_epochs=20, callbacks=[best]).fit(model, train_loader, val_loader)

surgseg.create_model(best.best_model_path).save_pretrained("my_model")
print("best validation IoU:", float(best.best_model_score))
