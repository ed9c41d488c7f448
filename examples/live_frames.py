"""Track frames from your own loop, here OpenCV's.

Usage: python examples/live_frames.py VIDEO_OR_CAMERA
"""

import sys

import cv2

import surgseg

camera = cv2.VideoCapture(int(sys.argv[1]) if sys.argv[1].isdigit() else sys.argv[1])
tracker = surgseg.Tracker(surgseg.create_model("stcn_lite.jigsaws"))
while (frame := camera.read()[1]) is not None:
    masks = tracker.step(frame, bgr=True)
    print("in view:", *(name for name, mask in masks.items() if mask.any()))
