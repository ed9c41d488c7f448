# The second stage, in which a teacher tells the parts apart in the frames that have only binary masks.
out: runs/deeplabv3plus.parts
keep: last
model:
  name: runs/deeplabv3plus.parts-first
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
    masks: parts
    binary_masks: masks
    binary_mask_share: 0.4
    val: []
    batch_size: 12
    crop_size: [192, 256]
    samples_per_epoch: 1200
    augmentation: {zoom: 0.6, rotation: 45, vertical_flip: 0.5, hue: 20, copy_paste: 0.2, endoscope: 0.3, grey: 0.05, extend_edges: 0.5}
trainer:
  max_epochs: 4
  gradient_clip_val: 1.0
  callbacks:
    - class_path: surgseg.training.Distillation
      init_args: {teacher: runs/deeplabv3plus.parts-teacher}
