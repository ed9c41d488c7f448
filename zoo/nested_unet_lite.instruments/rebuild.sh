#!/bin/sh
# Trains runs/nested_unet_lite.instruments. Run it again to go on after an interruption.
set -eu
. recipes/steps.sh

fit deeplabv3plus.instruments/first
label_instruments
[ -e runs/nested_unet_lite.instruments-start ] || python zoo/nested_unet_lite.instruments/start.py
fit nested_unet_lite.instruments/recipe
