format_version: 1
architecture: context
config:
  task: needle_passing
sha256: 5d8dcb7e12d453fcdf426ef264ede98f475cbfe4ca5d558379ea6c05e6b52896
description: The five states and the gesture of Needle Passing, from masks.
intended_use: Masks of stcn_lite.jigsaws on the JIGSAWS rig, of either hand. It misses many contacts.
data: JIGSAWS videos and gestures (Gao et al., JHU and Intuitive Surgical, 2014), with context labels by the UVA-DSA group
  (Hutchinson, Li, Reyes, Alemzadeh) and their labellers. The consensus context of 21 training trials, with model-labelled
  masks.
training: surgseg rebuild-context. The held_out scores are leave-one-user-out, each from one network; the model averages
  those and one of all users. The test scores are of every fifth frame, in float32. Scores look two seconds ahead unless
  named live.
scores:
  held_out/paper: 0.8686
  held_out/macro: 0.5041
  held_out/contact_f1: 0.0213
  held_out/gesture_accuracy: 0.7782
  held_out/gesture_edit: 0.8075
  held_out/gesture_f1_at_10: 0.8419
  held_out/live/paper: 0.8527
  held_out/live/macro: 0.4903
  held_out/live/contact_f1: 0.0183
  held_out/live/gesture_accuracy: 0.7403
  held_out/live/gesture_edit: 0.6991
  held_out/live/gesture_f1_at_10: 0.7707
  test/paper: 0.8731
  test/macro: 0.5612
  test/live/paper: 0.865
  test/live/macro: 0.555
  test/gestures/accuracy: 0.697
terms: Research use, subject to the data sets' own terms. Not a medical device.
