# Continues from pretrain.yaml, with the frames that the model of teacher.yaml has labelled.
out: runs/stcn_lite.jigsaws-distil
keep: last
model:
  name: runs/stcn_lite.jigsaws-pretrain
  options:
    learning_rate: 2.0e-3
data:
  class_path: surgseg.data.JIGSAWSDataModule
  init_args:
    root: $SURGSEG_DATA/jigsaws
    val: [Suturing_S05_T02, Knot_Tying_S03_T02]
    model_labels: runs/model_labels
    model_label_share: 0.55
    synthetic: 0.04
    batch_size: 16
    crop_size: [224, 224]
    samples_per_epoch: 4800
trainer:
  max_epochs: 9
  check_val_every_n_epoch: 3
  gradient_clip_val: 1.0
