#!/bin/sh
# Trains runs/stcn_lite.jigsaws. Run it again to go on after an interruption.
set -eu
. recipes/steps.sh

label_training_videos() {
    for task in suturing needle_passing knot_tying; do
        python recipes/training_videos.py "$SURGSEG_DATA/jigsaws" $task | xargs -0 surgseg label --no-scene-check --task $task "$@"
    done
}

fit stcn_lite.jigsaws/pretrain
fit stcn_lite.jigsaws/teacher
label_training_videos --model runs/stcn_lite.jigsaws-teacher --every 60 --out runs/model_labels
fit stcn_lite.jigsaws/distil
fit stcn_lite.jigsaws/memory
label_training_videos --model runs/stcn_lite.jigsaws-memory --every 70 --out runs/own_labels
fit stcn_lite.jigsaws/refine
fit stcn_lite.jigsaws/polish
fit stcn_lite.jigsaws/recipe
