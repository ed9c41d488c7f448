# Continues from refine.yaml at a low rate, and takes in the validation trials.
out: runs/stcn_lite.jigsaws-polish
keep: last
model:
  name: runs/stcn_lite.jigsaws-refine
  options:
    learning_rate: 6.0e-4
data:
  class_path: surgseg.data.JIGSAWSDataModule
  init_args:
    root: $SURGSEG_DATA/jigsaws
    val: []
    model_labels: runs/own_labels
    model_label_share: 0.2
    synthetic: 0.03
    batch_size: 32
    crop_size: [224, 224]
    samples_per_epoch: 4800
trainer:
  max_epochs: 5
  gradient_clip_val: 1.0
