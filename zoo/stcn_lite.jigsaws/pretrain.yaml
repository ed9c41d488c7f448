# The pyramid and the single-frame prior, on the labelled frames.
out: runs/stcn_lite.jigsaws-pretrain
keep: last
model:
  name: stcn_lite
  options:
    classes: [leftgrasper, rightgrasper, needle, thread, ring]
    encoder: mobilenetv4_conv_small.e2400_r224_in1k
    clip_length: 1
    optimizer: muon
    learning_rate: 3.0e-3
    weight_decay: 0.03
data:
  class_path: surgseg.data.JIGSAWSDataModule
  init_args:
    root: $SURGSEG_DATA/jigsaws
    val: [Suturing_S05_T02, Knot_Tying_S03_T02]
    synthetic: 0.02
    batch_size: 12
    crop_size: [224, 224]
    samples_per_epoch: 4800
trainer:
  max_epochs: 13
  check_val_every_n_epoch: 2
  gradient_clip_val: 1.0
