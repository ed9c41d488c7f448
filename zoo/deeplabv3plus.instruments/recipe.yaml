# The second stage, with the teacher's labels and what endoscopes do to a picture.
out: runs/deeplabv3plus.instruments
keep: last
model:
  name: runs/deeplabv3plus.instruments-first
  options:
    freeze_norms: false
    head_rate_factor: 1
    optimizer: muon
    learning_rate: 8.0e-4
    weight_decay: 0.05
data:
  class_path: surgseg.data.FolderDataModule
  init_args:
    root: $SURGSEG_DATA/endoscopy
    val: [endovis2015_op3, endoscapes_004, endoscapes_090]
    model_labels: runs/instrument_labels
    model_label_share: 0.15
    batch_size: 12
    crop_size: [192, 256]
    samples_per_epoch: 3600
    augmentation: {zoom: 0.5, rotation: 45, vertical_flip: 0.5, hue: 20, copy_paste: 0.4, endoscope: 0.7, grey: 0.15, extend_edges: 0.5}
trainer:
  max_epochs: 5
  gradient_clip_val: 1.0
