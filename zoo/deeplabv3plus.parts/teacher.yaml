out: runs/deeplabv3plus.parts-teacher
keep: last
model:
  name: dinov2.instruments
  options:
    classes: [shaft, head]
    exclusive: true
    short_side: 224
    freeze_norms: false
    learning_rate: 1.0e-3
    miss_weight: 0
    decoder_rate_factor: 1
    head_rate_factor: 10
data:
  class_path: surgseg.data.FolderDataModule
  init_args:
    root: $SURGSEG_DATA/endoscopy
    masks: parts
    val: [endovis2015_op3]
    batch_size: 6
    crop_size: [192, 256]
    samples_per_epoch: 1500
    augmentation: {zoom: 0.5, rotation: 45, vertical_flip: 0.5, hue: 20, copy_paste: 0.3, endoscope: 0.3, grey: 0.05, extend_edges: 0.5}
trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
