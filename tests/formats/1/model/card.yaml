format_version: 1
architecture: stcn_lite
config:
  classes:
  - shaft
  - jaws
  exclusive: false
  short_side: 64
  freeze_encoder: false
  optimizer: adamw
  learning_rate: 0.01
  weight_decay: 0.01
  schedule: decay
  encoder: mobilenetv3_small_050
  width: 4
  clip_length: 2
  class_dropout: 0.3
  reference_tokens: 24
sha256: a2c16a1b043e6ce1192c76ca7c3cb93204f4345b06bfb393d7316b7e20198c6d
