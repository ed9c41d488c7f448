# The last stage: the memory, on clips, over a fixed pyramid. The manual's zoo page has all the steps.
out: runs/stcn_lite.jigsaws
keep: last
model:
  name: runs/stcn_lite.jigsaws-polish
  options:
    clip_length: 2
    freeze_encoder: true
    class_dropout: 0.7
    learning_rate: 2.0e-3
data:
  class_path: surgseg.data.JIGSAWSDataModule
  init_args:
    root: $SURGSEG_DATA/jigsaws
    val: []
    synthetic: 0.04
    batch_size: 8
    crop_size: [224, 256]
    samples_per_epoch: 2400
    max_gap: 1
    augmentation: {zoom: 0.1, rotation: 5, horizontal_flip: 0.1, focus: 0.8, pasted_shapes: 0.6}
trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
