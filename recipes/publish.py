"""Puts a trained model into the zoo.

Usage: python recipes/publish.py NAME TRAINED_MODEL DATA_DIRECTORY

The card keeps its text and its settings for use and for fine-tuning. It gets the new hash and test scores.
"""

import sys
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file

from surgseg import ZOO, create_model
from surgseg.models.serialization import write_model_directory
from surgseg.training import evaluate_recipe
from surgseg.zoo import RECIPE_FILE, Card

CARD_SETTINGS = (
    "optimizer",
    "learning_rate",
    "weight_decay",
    "freeze_encoder",
    "freeze_norms",
    "head_rate_factor",
    "clip_length",
    "short_side",
    "symmetric_classes",
)

name, trained_model, data_directory = sys.argv[1:]
entry_directory = ZOO / name
card = Card.read(entry_directory)
model = create_model(trained_model, **{key: card.config[key] for key in CARD_SETTINGS if key in card.config})
saved = model.to_saved()
if hub := card.hub_weights:
    for key in load_file(hub.fetch()):
        del saved.state[hub.prefix + key]
write_model_directory(entry_directory, saved, half=True, overwrite=True)
card = replace(card, config=model.config, sha256=Card.read(entry_directory).sha256)
card.write(entry_directory)

scores = evaluate_recipe(entry_directory / RECIPE_FILE, name, Path(data_directory))
replace(card, scores={key: round(scores[key], 4) for key in card.scores}).write(entry_directory)
