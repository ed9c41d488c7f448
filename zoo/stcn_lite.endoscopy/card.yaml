format_version: 1
architecture: stcn_lite
config:
  classes:
  - instrument
  exclusive: false
  short_side: 256
  freeze_encoder: false
  optimizer: adamw
  learning_rate: 0.0003
  weight_decay: 0.01
  schedule: decay
  freeze_norms: true
  head_rate_factor: 10.0
  normalized: false
  ignore_index: null
  encoder: mobilenetv4_conv_small
  width: 32
  clip_length: 3
  class_dropout: 0.3
  reference_tokens: 400
  memory: deep
sha256: 208919d6fe99da1eaa482c38af0519e6349cbc0c34354dbb48332512e2991094
description: Follows any prompted object, and finds instruments with no prompt.
intended_use: Objects that you prompt in endoscopic video, in colour or grey, and the labels of surgseg adapt. It loses
  thin ones, such as a needle. For instruments with no prompt, deeplabv3plus.instruments is more accurate.
data: Clips made of 518 images from Endoscapes-Seg50 (Murali, Alapatt, Mascagni et al., CAMMA, Strasbourg) and from the
  MICCAI Endoscopic Vision challenges of 2015, 2017 and 2018, with their instruments, parts and anatomy. A fifth are made
  of JIGSAWS' labelled training frames (Gao et al., JHU and Intuitive Surgical; labels by the UVA-DSA group and their
  labellers). Three operations are the validation set. The scores are of unprompted instruments in 123 images of ten other
  Endoscapes operations, endovis2015_op4 and EndoVis 2017.
training: 'From ImageNet weights, by recipe.yaml: 16,800 clips, 90 minutes on one core.'
scores:
  test/iou: 0.7831
  test/dice: 0.8656
terms: Research use, subject to the data sets' own terms; Endoscapes is CC BY-NC-SA 4.0, so no commercial use. Not a medical
  device.
