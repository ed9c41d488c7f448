format_version: 1
architecture: context
config:
  task: suturing
sha256: c7d79cb436257e7646d59abcbe238175cdbe732cefc66513a751a6138acba4b6
description: The five states and the gesture of Suturing, from masks.
intended_use: Masks of stcn_lite.jigsaws on the JIGSAWS rig, of either hand. It misses many contacts.
data: JIGSAWS videos and gestures (Gao et al., JHU and Intuitive Surgical, 2014), with context labels by the UVA-DSA group
  (Hutchinson, Li, Reyes, Alemzadeh) and their labellers. The consensus context of 24 training trials, with model-labelled
  masks.
training: surgseg rebuild-context. The held_out scores are leave-one-user-out, each from one network; the model averages
  those and one of all users. The test scores are of every fifth frame, in float32. Scores look two seconds ahead unless
  named live.
scores:
  held_out/paper: 0.8878
  held_out/macro: 0.5724
  held_out/contact_f1: 0.5127
  held_out/gesture_accuracy: 0.8439
  held_out/gesture_edit: 0.8468
  held_out/gesture_f1_at_10: 0.8976
  held_out/live/paper: 0.8798
  held_out/live/macro: 0.5632
  held_out/live/contact_f1: 0.511
  held_out/live/gesture_accuracy: 0.8075
  held_out/live/gesture_edit: 0.7485
  held_out/live/gesture_f1_at_10: 0.8319
  test/paper: 0.9426
  test/macro: 0.8002
  test/live/paper: 0.9361
  test/live/macro: 0.7948
  test/gestures/accuracy: 0.8659
terms: Research use, subject to the data sets' own terms. Not a medical device.
