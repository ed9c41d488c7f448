out: runs/deeplabv3plus.parts-first
keep: last
model:
  name: runs/deeplabv3plus.instruments-first
  options:
    classes: [shaft, head]
    exclusive: true
    freeze_norms: false
    head_rate_factor: 1
    optimizer: muon
    learning_rate: 1.5e-3
    miss_weight: 0
    weight_decay: 0.05
data:
  class_path: surgseg.data.FolderDataModule
  init_args:
    root: $SURGSEG_DATA/endoscopy
    masks: parts
    binary_masks: masks
    val: []
    batch_size: 12
    crop_size: [192, 256]
    samples_per_epoch: 1200
    augmentation: {zoom: 0.5, rotation: 45, vertical_flip: 0.5, hue: 20, copy_paste: 0.4, endoscope: 0.5, grey: 0.05, extend_edges: 0.5}
trainer:
  max_epochs: 16
  precision: bf16-mixed
  gradient_clip_val: 1.0
