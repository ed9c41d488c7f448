# Continues from memory.yaml: the longest stage, on single frames, with frames that its model has labelled.
out: runs/stcn_lite.jigsaws-refine
keep: last
model:
  name: runs/stcn_lite.jigsaws-memory
  options:
    clip_length: 1
    learning_rate: 2.0e-3
data:
  class_path: surgseg.data.JIGSAWSDataModule
  init_args:
    root: $SURGSEG_DATA/jigsaws
    val: [Suturing_S05_T02, Knot_Tying_S03_T02]
    model_labels: runs/own_labels
    model_label_share: 0.2
    synthetic: 0.02
    batch_size: 16
    crop_size: [224, 224]
    samples_per_epoch: 4800
trainer:
  max_epochs: 28
  check_val_every_n_epoch: 4
  gradient_clip_val: 1.0
