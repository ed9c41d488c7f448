format_version: 1
architecture: deeplabv3plus
config:
  classes:
  - leftgrasper
  - rightgrasper
  - needle
  - thread
  - ring
  exclusive: false
  short_side: 480
  freeze_encoder: false
  optimizer: adamw
  learning_rate: 0.0003
  weight_decay: 0.01
  schedule: decay
  freeze_norms: true
  head_rate_factor: 10.0
  normalized: false
  ignore_index: null
  decoder_rate_factor: 1.0
  miss_weight: 0
  encoder: resnet18
  decoder:
    encoder_depth: 4
    decoder_channels: 64
    decoder_atrous_rates:
    - 2
    - 4
    - 6
    decoder_aspp_separable: false
    decoder_aspp_dropout: 0.1
sha256: a8148f7a181dc7f1928e9786d858ea9609a0cb39d21ce3e4372ea73152e8b882
description: The single-frame baseline for the same five classes.
intended_use: A baseline on JIGSAWS, and first masks for a tracker.
data: JIGSAWS videos (Gao et al., JHU and Intuitive Surgical, 2014), with labels by the UVA-DSA group (Hutchinson, Li,
  Reyes, Alemzadeh) and their labellers. 13 training trials have masks; Suturing_S05_T02 and Knot_Tying_S03_T02 are the
  validation set. The Suturing shapes were transcribed by a model from the labellers' files, and a script split Needle
  Passing's graspers into left and right. A few percent of the samples are synthetic.
training: 'From ImageNet weights, by recipe.yaml: 9,600 samples, half an hour on one core.'
scores:
  test/iou: 0.5939
  test/dice: 0.7154
  test/iou/leftgrasper: 0.8072
  test/iou/rightgrasper: 0.7155
  test/iou/needle: 0.3409
  test/iou/thread: 0.6141
  test/iou/ring: 0.4919
  test/knot_tying/iou: 0.7672
  test/knot_tying/iou/leftgrasper: 0.8183
  test/knot_tying/iou/rightgrasper: 0.7504
  test/knot_tying/iou/thread: 0.733
  test/needle_passing/iou: 0.558
  test/needle_passing/iou/leftgrasper: 0.8033
  test/needle_passing/iou/rightgrasper: 0.6832
  test/needle_passing/iou/needle: 0.3119
  test/needle_passing/iou/thread: 0.4996
  test/needle_passing/iou/ring: 0.4919
  test/suturing/iou: 0.7115
  test/suturing/iou/leftgrasper: 0.8019
  test/suturing/iou/rightgrasper: 0.7922
  test/suturing/iou/needle: 0.4881
  test/suturing/iou/thread: 0.7637
terms: Research use, subject to the data sets' own terms. Not a medical device.
