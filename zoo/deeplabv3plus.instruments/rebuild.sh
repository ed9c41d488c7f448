#!/bin/sh
# Trains runs/deeplabv3plus.instruments. Run it again to go on after an interruption.
set -eu
. recipes/steps.sh

fit deeplabv3plus.instruments/first
label_instruments
fit deeplabv3plus.instruments/recipe
