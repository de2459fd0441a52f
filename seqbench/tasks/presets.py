"""Which presets are kept only so that earlier results can be run again."""

from seqbench_generators.registry import TASKS, VERSIONS


def superseded_presets(name: str) -> list[str]:
    """Those that name an older version of the task, and those whose rows a `-v2` preset has, with a newer recipe."""
    presets = TASKS[name].presets
    older = {key for kind in VERSIONS if kind.name == name and kind is not TASKS[name] for key in kind.presets}
    renewed = [preset.params for key, preset in presets.items() if key.endswith("-v2")]
    replaced = {key for key, preset in presets.items() if preset.params in renewed and not key.endswith("-v2")}
    return [key for key in presets if key in older | replaced]
