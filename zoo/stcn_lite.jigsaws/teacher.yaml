# A larger, slower network, which labels the training videos for the small one.
out: runs/stcn_lite.jigsaws-teacher
keep: last
model:
  name: stcn_lite
  options:
    classes: [leftgrasper, rightgrasper, needle, thread, ring]
    encoder: resnet18.a1_in1k
    width: 48
    clip_length: 1
    optimizer: muon
    learning_rate: 3.0e-3
    weight_decay: 0.03
data:
  class_path: surgseg.data.JIGSAWSDataModule
  init_args:
    root: $SURGSEG_DATA/jigsaws
    val: [Suturing_S05_T02, Knot_Tying_S03_T02]
    batch_size: 12
    crop_size: [224, 224]
    samples_per_epoch: 4800
trainer:
  max_epochs: 8
  precision: bf16-mixed
  check_val_every_n_epoch: 2
  gradient_clip_val: 1.0
