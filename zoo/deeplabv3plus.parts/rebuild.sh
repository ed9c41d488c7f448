#!/bin/sh
# Trains runs/deeplabv3plus.parts. Run it again to go on after an interruption.
set -eu
. recipes/steps.sh

fit deeplabv3plus.instruments/first
fit deeplabv3plus.parts/first
fit deeplabv3plus.parts/teacher
fit deeplabv3plus.parts/recipe
