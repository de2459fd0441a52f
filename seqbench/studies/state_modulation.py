"""Whether a language model lets go of its state at a separator (Parnichkun et al., 2025)."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

from seqbench.core.errors import BadInput
from seqbench.ess.measure import measure_ess
from seqbench.ess.pretrained import load_model, load_tokenizer, read_pretrained
from seqbench.report.figures import literal
from seqbench.report.stats import Claim, Comparison, bootstrap
from seqbench.report.tables import Table
from seqbench.studies.lab import Lab
from seqbench.studies.panels import panels
from seqbench.studies.rows import Row, Rows

TOLERANCE = 1e-2
_NEAR = 3
_MOST_TEXT_TOKENS = 2**16

SENTENCES = [
    "The ferry leaves the northern pier at half past six on weekdays",
    "A sourdough starter needs flour and water about twice a day",
    "Most comets spend their lives far beyond the orbit of Neptune",
    "Her violin had been repaired twice before the second concert began",
    "Interest on the loan is added at the end of each quarter",
    "Beavers slow a river by building dams of branches and mud",
    "The compiler rejects any program that reads a variable before writing it",
    "Our goalkeeper saved two penalties in the last game of the season",
    "Wool keeps some of its warmth even when it is soaked through",
    "The treaty moved the border ten miles east of the old fort",
    "A blocked gutter can send rain straight into the cellar wall",
    "Children usually lose their first tooth at around six years old",
]
FUNCTIONS = [
    "int twice(int n) { return 2 * n;",
    "void greet(void) { puts(hello);",
    "double area(double r) { return PI * r * r;",
    "int is_even(long k) { return k % 2 == 0;",
    "void clear(char *line) { line[0] = 0;",
    "float mean(float a, float b) { return (a + b) / 2;",
    "void shut(int door) { close(door);",
    "int larger(int x, int y) { return x > y ? x : y;",
    "void tick(Clock *c) { c->seconds += 1;",
    "char first(const char *word) { return word[0];",
    "void drop(Node *node) { free(node);",
    "int is_empty(Queue q) { return q.size == 0;",
]
"""Each lacks its closing brace."""
PARTS = {"end of text": SENTENCES, "full stop": SENTENCES, "closing brace": FUNCTIONS}
MODELS = {"quick": "distilbert/distilgpt2", "full": "openai-community/gpt2", "published": "state-spaces/mamba-2.8b-hf"}
TEXT = (
    "The Harrow Lane bakery opens before dawn. Its ovens, which the bakers call Big Tansy and Little Tansy, take an "
    "hour to warm. Big Tansy bakes the rye loaves and Little Tansy bakes the seed rolls. By seven the rye loaves are "
    "cooling by the door, and a queue has formed along Harrow Lane. Most people come for the seed rolls, which sell "
    "out first. When Little Tansy broke down last spring, the seed rolls went into Big Tansy beside the rye loaves, "
    "and nobody on Harrow Lane could tell the difference. The bakers could, and had Little Tansy mended in a week."
)


def collect(lab: Lab) -> list[Row]:
    name = lab.language_model or MODELS[lab.size]
    tokenizer, limit = load_tokenizer(name)
    text = tokenizer("\n".join(lab.texts or [TEXT]))["input_ids"]
    if not 3 <= len(text) <= _MOST_TEXT_TOKENS:
        raise BadInput(f"the text has {len(text):,} tokens, and must have from 3 to {_MOST_TEXT_TOKENS:,}")
    if tokenizer.eos_token_id is None:
        raise BadInput(f"{name} has no end-of-text token")
    model, rows = load_model(name).to(lab.machines.local_device()), []
    full_stop, brace = (tokenizer(sign, add_special_tokens=False)["input_ids"][-1] for sign in (".", " }"))
    signs, spaces = (tokenizer.eos_token_id, full_stop, brace), ("", " ", "\n")
    for (part, passages), separator, space in zip(PARTS.items(), signs, spaces, strict=True):
        ids: list[int] = []
        separators = []
        for passage in passages:
            ids += [*tokenizer(space + passage if ids else passage, add_special_tokens=False)["input_ids"], separator]
            separators.append(len(ids) - 1)
        if len(ids) > limit:
            raise BadInput(f"{name} reads {limit} tokens at most, and the passages have {len(ids)}")
        for i, ess in enumerate(_total_ess(model, ids), 1):
            read = {"position": i, "token": tokenizer.decode([ids[i]]), "separator": i in separators}
            rows.append({"model": name, "part": part, **read, "total_ess": ess})
    return rows + [{"model": name, "part": "text"} | row for row in _losses(model, text, limit)]


def _total_ess(model: Any, ids: list[int]) -> list[float]:
    """At each i from 1: the state that is carried into token i."""
    total = torch.zeros(len(ids) - 1, dtype=torch.float64)
    for op, channels in read_pretrained(model, torch.tensor([ids], device=model.device)):
        counts = measure_ess(op, TOLERANCE, positions=range(1, len(ids)), budget=60).tolerance
        total += counts.mean((0, 1)) * op.heads * channels
    return total.tolist()


@torch.no_grad()
def _losses(model: Any, text: list[int], window: int) -> list[Row]:
    """A bigram counts as repeated if it came earlier in the same window."""
    rows = []
    for start in range(0, len(text) - 1, window):
        ids, seen = text[start : start + window], set()
        tensor = torch.tensor(ids, device=model.device)
        losses = F.cross_entropy(model(tensor[None]).logits[0, :-1], tensor[1:], reduction="none").tolist()
        for i, loss in enumerate(losses, 1):
            rows.append({"position": start + i, "loss": loss, "repeated": (ids[i - 1], ids[i]) in seen})
            seen.add((ids[i - 1], ids[i]))
    return rows


def judge(rows: Rows) -> list[Claim]:
    claims = []
    for part in PARTS:
        own = rows.where(part=part)
        ess = np.array(own.column("total_ess"))
        places = [k for k in range(_NEAR, len(own) - _NEAR) if own[k]["separator"]]
        around = [max(1e-9, np.delete(ess[k - _NEAR : k + _NEAR + 1], _NEAR).mean()) for k in places]
        text = f"its change in percent, against the {_NEAR} tokens on either side, in {own[0]['model']}"
        dip = Comparison(text, bootstrap(100 * (ess[places] / around - 1)), "behind")
        claims.append(Claim(f"ESS dips at the separator: {part}.", [dip]))
    return claims


def tables(rows: Rows) -> dict[str, Table]:
    kinds = {"all": rows.where(part="text"), "those that complete a repeated bigram": rows.where(repeated=True)}
    found = [(kind, len(own), math.exp(own.mean("loss").value)) for kind, own in kinds.items() if own]
    return {"On the text:": Table(["tokens", "count", "perplexity"], found)}


def draw(rows: Rows) -> Figure:
    figure, found = panels(len(PARTS), 1, width=17, height=2.8)
    figure.suptitle(literal(f"{rows[0]['model']}: total ESS at {TOLERANCE:g} by token"))
    for axes, part in zip(found, PARTS, strict=True):
        own = rows.where(part=part)
        axes.plot(own.column("position"), own.column("total_ess"), ".-")
        for position in own.where(separator=True).column("position"):
            axes.axvline(position, color="C1", alpha=0.4)
        # A token such as "=" has a quote before it, if the rows were read from a CSV file.
        words = ["<end>" if row["separator"] and part == "end of text" else row["token"].strip("' \n") for row in own]
        axes.set_xticks(own.column("position"), list(map(literal, words)), rotation=90, fontsize=7)
        axes.set(title=f"separated by: {part}", ylim=(0, None), xlim=(0, len(own) + 1))
    return figure
