"""Reading of JSON and YAML files, validated against a pydantic model."""

import json
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import BaseModel, Field, StringConstraints, ValidationError

ClassName = Annotated[str, Field(coerce_numbers_to_str=True), StringConstraints(strip_whitespace=True, min_length=1)]
"""A non-empty class name. Numbers are converted to strings."""


def read_document[Model: BaseModel](path: Path, model: type[Model], kind: str, max_megabytes: int = 50) -> Model:
    """Parse and validate a file.

    Args:
        path: A YAML file if its extension is `.yaml` or `.yml`, otherwise a JSON file.
        model: The schema.
        kind: The format's name in error messages, such as "a COCO file".
        max_megabytes: The limit on the file size.

    Returns:
        The validated content.

    Raises:
        ValueError: The file is too large, malformed or invalid. The message names the first invalid field.
    """
    if path.stat().st_size > max_megabytes * 10**6:
        raise ValueError(f"{path} is over {max_megabytes} MB, too large for {kind}; split it.")
    parse = yaml.safe_load if path.suffix.lower() in (".yaml", ".yml") else json.loads
    try:
        return model.model_validate(parse(path.read_bytes()))
    except (ValueError, yaml.YAMLError) as error:
        cause = _describe_first_error(error) if isinstance(error, ValidationError) else error
        raise ValueError(f"Cannot read {path} as {kind} ({cause}). Correct it, or export it again.") from error


def _describe_first_error(error: ValidationError) -> str:
    details = error.errors(include_input=False)[0]
    location = ".".join(str(key) for key in details["loc"])
    message = details["msg"].removeprefix("Value error, ")
    return f"{location}: {message}" if location else message
