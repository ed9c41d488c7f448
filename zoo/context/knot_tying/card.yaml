format_version: 1
architecture: context
config:
  task: knot_tying
sha256: a493df2306ea49c5682fedde773c890c581f902d484cd7d60000945fe29ad9a2
description: The five states and the gesture of Knot Tying, from masks.
intended_use: Masks of stcn_lite.jigsaws on the JIGSAWS rig, of either hand. It misses many contacts.
data: JIGSAWS videos and gestures (Gao et al., JHU and Intuitive Surgical, 2014), with context labels by the UVA-DSA group
  (Hutchinson, Li, Reyes, Alemzadeh) and their labellers. The consensus context of 24 training trials, with model-labelled
  masks.
training: surgseg rebuild-context. The held_out scores are leave-one-user-out, each from one network; the model averages
  those and one of all users. The test scores are of every fifth frame, in float32. Scores look two seconds ahead unless
  named live.
scores:
  held_out/paper: 0.8796
  held_out/macro: 0.6566
  held_out/contact_f1: 0.1785
  held_out/gesture_accuracy: 0.8425
  held_out/gesture_edit: 0.8382
  held_out/gesture_f1_at_10: 0.8975
  held_out/live/paper: 0.8588
  held_out/live/macro: 0.6332
  held_out/live/contact_f1: 0.1616
  held_out/live/gesture_accuracy: 0.8092
  held_out/live/gesture_edit: 0.7049
  held_out/live/gesture_f1_at_10: 0.8027
  test/paper: 0.9192
  test/macro: 0.7229
  test/live/paper: 0.9032
  test/live/macro: 0.7041
  test/gestures/accuracy: 0.8571
terms: Research use, subject to the data sets' own terms. Not a medical device.
