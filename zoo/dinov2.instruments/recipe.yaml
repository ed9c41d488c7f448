out: runs/dinov2.instruments
keep: last
model:
  name: dinov2
  options:
    classes: [instrument]
    short_side: 320
    learning_rate: 1.0e-3
    miss_weight: 0
    weight_decay: 0.05
data:
  class_path: surgseg.data.FolderDataModule
  init_args:
    root: $SURGSEG_DATA/endoscopy
    val: [endovis2015_op3, endoscapes_004, endoscapes_090]
    batch_size: 8
    crop_size: [256, 320]
    samples_per_epoch: 800
    augmentation: {zoom: 0.6, rotation: 45, vertical_flip: 0.5, hue: 20, copy_paste: 0.4, endoscope: 1.0, grey: 0.15, extend_edges: 0.5}
trainer:
  max_epochs: 15
  precision: bf16-mixed
  check_val_every_n_epoch: 3
  gradient_clip_val: 1.0
