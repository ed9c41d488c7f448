# rebuild.sh makes the model labels and the starting weights.
out: runs/nested_unet_lite.instruments
keep: last
model:
  name: runs/nested_unet_lite.instruments-start
  options:
    short_side: 160
    optimizer: muon
    learning_rate: 1.2e-3
    weight_decay: 0.05
data:
  class_path: surgseg.data.FolderDataModule
  init_args:
    root: $SURGSEG_DATA/endoscopy
    val: [endovis2015_op3, endoscapes_004, endoscapes_090]
    model_labels: runs/instrument_labels
    model_label_share: 0.1
    batch_size: 8
    crop_size: [128, 192]
    samples_per_epoch: 2000
    augmentation: {zoom: 0.4, rotation: 45, vertical_flip: 0.5, hue: 20, copy_paste: 0.4, endoscope: 0.5, grey: 0.1, extend_edges: 0.5}
trainer:
  max_epochs: 4
  check_val_every_n_epoch: 4
  gradient_clip_val: 1.0
