# The steps that the zoo's rebuild.sh files share.

# Trains the recipe zoo/$1.yaml, unless its model is there already.
fit() {
    [ -e "$(sed -n 's/^out: //p' "zoo/$1.yaml")/card.yaml" ] || surgseg fit --config "zoo/$1.yaml"
}

# These videos are added because they are unlike the training data, so the scene check is off.
label_instruments() {
    set -- --model dinov2.instruments --no-scene-check --out runs/instrument_labels
    surgseg label "$@" --every 12 "$SURGSEG_DATA"/endoscopy/unlabelled/*.mp4
    # Not Knot Tying, in which the teacher takes the tube for an instrument.
    for task in Suturing Needle_Passing; do
        surgseg label "$@" --every 240 "$SURGSEG_DATA"/jigsaws/$task/video/*_[CD]002_capture1.avi
    done
}
