"""Reproduces the zoo's entries: the scores on their cards, and the context models themselves."""

from pathlib import Path

from surgseg import DEFAULT_MODEL, ZOO
from surgseg.context import Task, fit_context, measure_trial, read_gestures, read_labels
from surgseg.context.fitting import MeasuredTrial
from surgseg.data.jigsaws import FPS, JIGSAWSDirectory
from surgseg.experiments.jigsaws import FRAMES_PER_TIME_STEP, evaluate_context_model, select_trials
from surgseg.inference.pipeline import Pipeline
from surgseg.training import evaluate_recipe
from surgseg.trials import Trial
from surgseg.utils.files import compute_checksum
from surgseg.zoo import CONTEXT_FILE, RECIPE_FILE, Card


def measure_card_scores(name: str, card: Card, data_directory: Path) -> dict[str, float]:
    """Evaluate a zoo entry on its test split.

    Args:
        name: The entry's name.
        card: The entry's card.
        data_directory: The directory that holds the data sets.

    Returns:
        The scores, under the names that cards use.
    """
    if card.architecture == "context":
        return evaluate_context_model(card.verify_weights(ZOO / name), data_directory / "jigsaws")
    return evaluate_recipe(ZOO / name / RECIPE_FILE, name, data_directory)


def rebuild_context_model(task: Task, root: Path, output_directory: Path) -> Card:
    """Fit a task's context model to the default model's masks, and save it with its card.

    Args:
        task: A JIGSAWS task.
        root: The JIGSAWS directory.
        output_directory: Where to write the model and the card.

    Returns:
        The card, with the cross-validation and test scores.

    Raises:
        FileExistsError: If `output_directory` already contains a context model.
    """
    model_path = output_directory / CONTEXT_FILE
    if model_path.exists():
        raise FileExistsError(f"{output_directory} already contains a model; choose another --out.")
    dataset, training_trials = select_trials(root, "train")
    pipeline = Pipeline(model=DEFAULT_MODEL, every=FRAMES_PER_TIME_STEP, check_scene=False)
    trials = [_extract_features(task, dataset, trial, pipeline) for trial in training_trials if trial.task == task.name]
    model = fit_context(task, trials)
    model.save(model_path)
    scores = model.scores | evaluate_context_model(model_path, root)
    card = Card(
        architecture="context",
        config={"task": task.name},
        sha256=compute_checksum(model_path),
        description=f"The five states and the gesture of {task.name.replace('_', ' ').title()}, from masks.",
        intended_use=f"Masks of {DEFAULT_MODEL} on the JIGSAWS rig, of either hand. It misses many contacts.",
        data="JIGSAWS videos and gestures (Gao et al., JHU and Intuitive Surgical, 2014), with context labels by the "
        "UVA-DSA group (Hutchinson, Li, Reyes, Alemzadeh) and their labellers. The consensus context of "
        f"{len(trials)} training trials, with model-labelled masks.",
        training="surgseg rebuild-context. The held_out scores are leave-one-user-out, each from one network; the "
        "model averages those and one of all users. The test scores are of every fifth frame, in float32. "
        "Scores look two seconds ahead unless named live.",
        scores={name: round(score, 4) for name, score in scores.items()},
        terms="Research use, subject to the data sets' own terms. Not a medical device.",
    )
    card.write(output_directory)
    return card


def _extract_features(task: Task, dataset: JIGSAWSDirectory, trial: Trial, pipeline: Pipeline) -> MeasuredTrial:
    return measure_trial(
        task,
        masks=((result.frame, result.masks) for result in pipeline.run(dataset.get_video_path(trial))),
        labels=read_labels(dataset.get_context_labels_path(trial), task),
        group=str(trial.user),
        fps=FPS,
        gestures=read_gestures(dataset.get_gestures_path(trial)),
    )
