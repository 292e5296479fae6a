"""Reading the versioned JSON files that describe stored things."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from .errors import GproError, first_line
from .settings import first_problem

Description = TypeVar("Description", bound=BaseModel)


def read_description(path: Path, model: type[Description], current_version: int) -> Description:
    try:
        content = json.loads(path.read_bytes())
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > current_version:
            raise GproError(f"{path.parent} is in format {version}, from a newer gpro-data. Upgrade gpro-data.")
        return model.model_validate(content)
    except ValidationError as error:
        raise GproError(f"{path} is damaged ({first_problem(error)}). Restore or remake it.") from error
    except ValueError as error:
        raise GproError(f"{path} is damaged ({first_line(error)}). Restore or remake it.") from error
