"""A run's settings as options that repeat it from any working directory."""

from pathlib import Path

from .identity import LOCATIONS, Identity
from .parser import as_config, import_from
from .saved import Stage


def reopening_options(settings: str, stage: Stage | None, place: Path | None) -> list[str]:
    """`settings` as options, with the relative paths that `stage` used made to lead there again.

    A relative path to data is looked for where the stage was started, then here, and then in the
    folders above the run's own `place`. The data's hash tells whether the right thing was found.
    """
    options = as_config(settings)
    started = [Path(stage.directory)] if stage and stage.directory else []
    for directory in started:
        import_from(directory)
    if not (stage and place and stage.identity.data_hash):
        return options
    starts = [*started, Path.cwd(), *place.resolve().parents]
    for name, value in Identity(settings).options.items():
        if name in (*LOCATIONS, "data.cache_dir") and isinstance(value, str):
            start = next((start for start in starts if (start / value).exists()), Path.cwd())
            if (start / value).resolve() != Path(value).resolve():
                options.append(f"--{name}={start / value}")
    return options
