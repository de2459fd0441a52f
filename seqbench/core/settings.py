"""`--set KEY=VALUE` and `--config FILE.toml`, as one flat mapping with keys such as "train.lr"."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from seqbench.core.errors import BadInput
from seqbench.core.files import read_text
from seqbench.core.names import choose

SECTIONS = ("task", "model", "train")
_MOST_BYTES = 10**6

Settings = dict[str, Any]


def read_toml(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > _MOST_BYTES:
        raise BadInput(f"{path} is too large for a file of settings, which may have 1 MB")
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        found = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1].strip() if found else ""
        raise BadInput(f"{path} is not valid TOML: {error}" + (f"\n  {line[:100]!r}" if line else "")) from None


def flatten(table: Mapping[str, Any], sections: Iterable[str] = SECTIONS) -> Settings:
    """Nested tables or dotted keys, as "section.key" entries. Only a model's keys keep their case: S4 has `N`."""
    if not isinstance(table, Mapping):
        raise BadInput(f'settings must be a dict, such as {{"train.lr": 1e-3}}, not {table!r:.60}')
    flat: Settings = {}
    for name, value in table.items():
        head, _, key = name.partition(".")
        if not key and not isinstance(value, Mapping):
            raise BadInput(f"{name!r} needs a section: write {' or '.join(f'{s}.{name}' for s in sections)}")
        head = choose(head, sections, "section")
        for inner, item in ({key: value} if key else value).items():
            full = f"{head}.{(inner if head == 'model' else inner.lower()).strip().replace('-', '_')}"
            if full in flat:
                raise BadInput(f"{full} is given twice")
            flat[full] = item
    return flat


def parse_value(text: str) -> Any:
    """A TOML value, or else what was plainly meant: True, none, .5, 1e-4,1e-2 or a bare word."""
    text = text.strip()
    if text.lower() in ("none", "null"):
        return None
    try:
        return tomllib.loads(f"value = {text.lower() if text.lower() in ('true', 'false') else text}")["value"]
    except RecursionError:
        raise BadInput(f"{text:.20}... is nested too deeply") from None
    except ValueError:
        pass
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return [parse_value(part) for part in text.strip("[]()").split(",")] if "," in text else text


def gather(config: Path | None, assignments: Iterable[str] | None, sections: Iterable[str] = SECTIONS) -> Settings:
    """The file's settings, then the command line's over them.

    One file can serve several commands, so its other sections are passed over. `--set` refuses them.
    """
    settings = flatten(read_toml(config)) if config else {}
    settings = {key: value for key, value in settings.items() if key.partition(".")[0] in sections}
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        if not equals or not text.strip():
            raise BadInput(f"--set {assignment!r} must be KEY=VALUE, such as task.seq_len=512")
        settings |= flatten({key.strip(): parse_value(text)}, sections)
    return settings


def section(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key.removeprefix(f"{name}."): value for key, value in settings.items() if key.startswith(f"{name}.")}
