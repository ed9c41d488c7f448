# Continues from distil.yaml: the whole network with its memory, on clips.
out: runs/stcn_lite.jigsaws-memory
keep: last
model:
  name: runs/stcn_lite.jigsaws-distil
  options:
    clip_length: 2
    learning_rate: 7.0e-4
data:
  class_path: surgseg.data.JIGSAWSDataModule
  init_args:
    root: $SURGSEG_DATA/jigsaws
    val: [Suturing_S05_T02, Knot_Tying_S03_T02]
    model_labels: runs/model_labels
    model_label_share: 0.45
    synthetic: 0.04
    batch_size: 8
    crop_size: [224, 256]
    samples_per_epoch: 2400
    max_gap: 1
    augmentation: {zoom: 0.1, rotation: 5, horizontal_flip: 0.1, focus: 0.8, pasted_shapes: 0.6}
trainer:
  max_epochs: 4
  check_val_every_n_epoch: 2
  gradient_clip_val: 1.0
