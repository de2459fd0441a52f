"""The files that let `datasets` and the Hugging Face Hub open a folder. All follow from the manifest."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seqbench.core.errors import BadInput
from seqbench.core.files import json_hash, read_json, read_text
from seqbench.data.manifest import Manifest
from seqbench.tasks.imported import Imported
from seqbench_generators.task import SPLITS

CARD, VOCABULARY = "README.md", "vocabulary.json"

# `load_dataset` keys its cache on the config, so the hash in its description keeps stale rows from being served.
_CARD = """\
---
pretty_name: seqbench {task.label}
tags:
- seqbench
- {origin}
configs:
- config_name: default
  description: content hash {manifest.content_hash}
  data_files:
{data_files}
---

# {task.label}

{summary}

{made}
`{params}`. Models are scored by {task.metric}.

| Split | Rows |
|---|---|
{splits}

| Column | Type | Shape of a row |
|---|---|---|
{columns}

Each row is stored flat: reshape it as above. {targets}

`manifest.json` has each shard's SHA-256, and `seqbench verify` checks them. {ending}
"""
TRAINING = "\n## Training on it\n"
_ALREADY_SHIFTED = """
**The targets are already shifted**: the model's output at a step must give the target at that same step. A Hugging Face
model shifts its `labels` once more, and would learn nothing from these in silence. So compute the loss yourself:

```python
logits = model(input_ids=inputs).logits
loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
```
"""
_AGAIN = "To make the same rows again:\n\n```\nseqbench generate {} --out data {}\n```"


def _globs(manifest: Manifest) -> dict[str, str]:
    """`load_dataset` refuses a split without rows, so the card leaves those out."""
    return {name: f"{name}/data-*.arrow" for name in SPLITS if manifest.splits[name].rows}


def card(manifest: Manifest) -> str:
    task, rows = manifest.generator, manifest.rows._asdict()
    # A parameter that the task has gained since is left out, so the card of an older dataset stays as it was.
    params = {k: v for k, v in task.settable.items() if k in manifest.task.params or k not in task.params}
    options = [f"--{name} {value}" for name, value in (rows | {"seed": manifest.seed}).items()]
    options += [f"--set task.{key}={value}" for key, value in params.items()]
    origin, ending = "synthetic", _AGAIN.format(task.argument, " ".join(options))
    made = f"Made by seqbench from version {task.version} of the task, with seed {manifest.seed} and the parameters"
    if isinstance(task, Imported):
        origin, made, params = "imported", "Made by `seqbench import`, with the parameters", task.params
        ending = f"`{VOCABULARY}` has the words and the labels that the ids stand for."
    has_token_targets = task.tokens and task.target_column.shape == (task.length,) and not task.bottleneck
    return _CARD.format(
        origin=origin,
        made=made,
        ending=ending,
        task=task,
        manifest=manifest,
        summary=task.summary(),
        params=json.dumps(params),
        data_files="\n".join(f"  - split: {name}\n    path: {glob}" for name, glob in _globs(manifest).items()),
        splits="\n".join(f"| {name} | {count:,} |" for name, count in rows.items()),
        columns="\n".join(f"| `{name}` | {c.dtype} | {c.shape} |" for name, c in manifest.columns.items()),
        targets=task.scoring.layout,
    ) + (TRAINING + _ALREADY_SHIFTED if has_token_targets else "")


def indexes(manifest: Manifest) -> dict[str, Any]:
    """The JSON files that `load_from_disk` reads, by path."""
    features = {
        name: {"feature": {"dtype": c.dtype, "_type": "Value"}, "length": math.prod(c.shape), "_type": "List"}
        for name, c in sorted(manifest.columns.items())
    }
    files: dict[str, Any] = {"dataset_dict.json": {"splits": list(SPLITS)}}
    for name, split in manifest.splits.items():
        files[f"{name}/dataset_info.json"] = {"features": features}
        files[f"{name}/state.json"] = {
            "_data_files": [{"filename": Path(shard.path).name} for shard in split.shards],
            "_fingerprint": f"{manifest.content_hash[:16]}-{name}",  # Keys the cache of `Dataset.map`.
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": name,
        }
    return files


def side_faults(folder: Path, manifest: Manifest) -> Iterator[str]:
    """The card may be edited, as long as it keeps what `load_dataset` needs."""
    hashes = {name: json_hash(value) for name, value in indexes(manifest).items()}
    if isinstance(manifest.generator, Imported):
        hashes[VOCABULARY] = manifest.generator.vocabulary_hash
    for name in (CARD, *hashes):
        fault = f"{folder / name} does not agree with the manifest"
        try:
            if name == CARD:
                header = read_text(folder / name).partition("\n---")[0]
                if not all(text in header for text in (manifest.content_hash, *_globs(manifest).values())):
                    yield f"{fault}: its YAML header needs the content hash and the data files"
            elif json_hash(read_json(folder / name)) != hashes[name]:
                yield fault
        except BadInput as error:
            yield str(error)
