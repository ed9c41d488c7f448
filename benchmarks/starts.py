"""The ImageNet baseline with which the zoo's weights are compared as an initialization for fine-tuning."""

import surgseg
from surgseg.models import SegmentationModel

IMAGENET_TAGS = {"resnet18": "a1_in1k", "mobilenetv4_conv_small": "e2400_r224_in1k"}
FINE_TUNING_SETTINGS = (
    "optimizer",
    "learning_rate",
    "weight_decay",
    "freeze_norms",
    "head_rate_factor",
    "decoder_rate_factor",
    "miss_weight",
)


def create_imagenet_baseline(zoo_model: SegmentationModel) -> SegmentationModel:
    """Create the same network with an ImageNet encoder and its architecture's default training settings."""
    config = {name: value for name, value in zoo_model.config.items() if name not in FINE_TUNING_SETTINGS}
    config["encoder"] += f".{IMAGENET_TAGS[config['encoder']]}"
    return surgseg.create_model(zoo_model.architecture, **config)
