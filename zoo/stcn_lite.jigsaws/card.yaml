format_version: 1
architecture: stcn_lite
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
  learning_rate: 0.0006
  weight_decay: 0.01
  schedule: decay
  encoder: mobilenetv4_conv_small
  width: 32
  clip_length: 2
  class_dropout: 0.7
  reference_tokens: 400
  freeze_norms: true
  head_rate_factor: 10.0
sha256: 3d5d926c00f87ad853561ff02a66f5ed25d12da2a41fe49ec085f38f4c6b62ed
description: Tracks graspers, needle, thread and rings in dry-lab video, with no prompt.
intended_use: 'JIGSAWS'' three tasks on its rig, and a start for fine-tuning. Prompted objects of other kinds are tracked
  roughly: IoU 0.35 and 0.44 on two unseen scenes, where the first mask left in place scores 0.28 and 0.40.'
data: JIGSAWS videos (Gao et al., JHU and Intuitive Surgical, 2014), with labels by the UVA-DSA group (Hutchinson, Li,
  Reyes, Alemzadeh) and their labellers. 15 training trials have masks; Suturing_S05_T02 and Knot_Tying_S03_T02 were the
  validation set until the last two stages. The Suturing shapes were transcribed by a model from the labellers' files,
  and a script split Needle Passing's graspers into left and right. A few percent of the samples are synthetic. It also
  learned from about 5,000 model-labelled frames of the training videos.
training: 'From ImageNet weights, by the six stages of rebuild.sh: 264,000 single frames and 16,800 clips. The models
  of teacher.yaml and memory.yaml made the model labels.'
scores:
  test/iou: 0.6366
  test/dice: 0.7426
  test/iou/leftgrasper: 0.8534
  test/iou/rightgrasper: 0.7809
  test/iou/needle: 0.3648
  test/iou/thread: 0.6742
  test/iou/ring: 0.5098
  test/knot_tying/iou: 0.823
  test/knot_tying/iou/leftgrasper: 0.8518
  test/knot_tying/iou/rightgrasper: 0.8225
  test/knot_tying/iou/thread: 0.7948
  test/needle_passing/iou: 0.5994
  test/needle_passing/iou/leftgrasper: 0.85
  test/needle_passing/iou/rightgrasper: 0.7478
  test/needle_passing/iou/needle: 0.3247
  test/needle_passing/iou/thread: 0.5649
  test/needle_passing/iou/ring: 0.5098
  test/suturing/iou: 0.7732
  test/suturing/iou/leftgrasper: 0.8754
  test/suturing/iou/rightgrasper: 0.8475
  test/suturing/iou/needle: 0.5686
  test/suturing/iou/thread: 0.8012
terms: Research use, subject to the data sets' own terms. Not a medical device.
