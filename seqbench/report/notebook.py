"""What `evaluate` returns: the stored records, which also show themselves at a prompt and in a notebook."""

import html
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, PrivateAttr

from seqbench.records.result import Result
from seqbench.records.verdict import Finished, Verdict
from seqbench.report.summary import run_tables, run_title
from seqbench.report.tables import Table


class LikeJson(BaseModel):
    """Indexed as its file is: result["metrics"]["accuracy"]."""

    def __getitem__(self, key: str) -> Any:
        return self.model_dump(mode="json", include={key})[key]

    def __contains__(self, key: object) -> bool:
        return key in type(self).model_fields or key in type(self).model_computed_fields

    def get(self, key: str, default: Any = None) -> Any:
        return self.model_dump(mode="json", include={key}).get(key, default)

    def __repr__(self) -> str:
        return str(self)


class ShownResult(LikeJson, Result):
    _folder: Path | None = PrivateAttr(None)

    @classmethod
    def showing(cls, result: Result, folder: Path | None = None) -> Self:
        shown = cls(**dict(result))
        shown._folder = folder
        return shown

    def __str__(self) -> str:
        return f"{run_title(self)}\n" + "\n\n".join(table.text() for table in run_tables(self, self._folder))

    def _repr_html_(self) -> str:
        return f"<b>{html.escape(run_title(self))}</b>" + "".join(table.html() for table in run_tables(self))


class ShownResults(list[ShownResult]):
    def _table(self) -> Table:
        from seqbench.report.results import run_table  # It is slow to import.

        return run_table(self)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


class ShownVerdict(LikeJson, Verdict):
    _text: str = PrivateAttr("")
    _html: str = PrivateAttr("")
    _results: ShownResults = PrivateAttr(default_factory=ShownResults)

    @classmethod
    def showing(cls, finished: Finished, is_kept: bool) -> Self:
        """This also saves the suite's picture beside the verdict's file."""
        from seqbench.report.collect import model_label
        from seqbench.report.figures import data_url, save_figure
        from seqbench.report.verdict import picture, shown

        verdict, sections = cls(**dict(finished.verdict)), shown(finished)
        verdict._results = ShownResults(map(ShownResult.showing, finished.results.values()))
        verdict._text = "\n\n".join(section.text() for section in sections)
        verdict._html = "".join(section.html() for section in sections)
        places = f"saved in {finished.path.parent}"
        if figure := picture(finished, model_label(verdict)):
            path = finished.path.with_name(finished.path.name.removesuffix(".verdict.json") + ".png")
            save_figure(figure, path)
            source = data_url(path.read_bytes())
            verdict._html += f'<img src="{source}" alt="The score on each rung" style="max-width: 100%">'
            places = f"drawn in {path}\n{places}"
        if is_kept:
            verdict._text += f"\n\n{places}"
        return verdict

    @property
    def results(self) -> ShownResults:
        """Of every run, at every rate."""
        return self._results

    def __str__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._html
