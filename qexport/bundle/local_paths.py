"""Local paths that a checkpoint's own settings would carry into a bundle."""

import json
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

PATH_KEYS = ("_file", "_path", "_dir", "_folder")  # how transformers and trainers end the name of a path
RELATIVE = ("./", "../", "~/", ".\\", "..\\", "~\\")
TEXT_KEYS = ("_token", "_tokens", "_template", "added_tokens_decoder")


def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """A config without the keys that say where something lay when it was saved or loaded."""
    kept = {}
    for key, value in settings.items():
        if str(key).endswith(TEXT_KEYS):  # a token may start with a slash
            kept[key] = value
        elif isinstance(value, dict):
            kept[key] = without_paths(value)
        elif not _names_a_place(str(key), value):
            kept[key] = value
    return kept


def clean_tokenizer_configs(folder: Path) -> None:
    """`save_pretrained` writes back every key that it was loaded with."""
    for file in folder.rglob("tokenizer_config.json"):
        saved = json.loads(file.read_bytes())
        if (cleaned := without_paths(saved)) != saved:
            file.write_text(json.dumps(cleaned, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _names_a_place(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_names_a_place(key, item) for item in value)
    if not isinstance(value, str):
        return False
    # A checkpoint may have been saved on another system.
    absolute = PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute()
    return absolute or key.endswith(PATH_KEYS) or value.startswith(RELATIVE)
