import copy
import csv
import html
import shutil
from pathlib import Path

import pytest

from seqbench.leaderboard.board import boards
from seqbench.leaderboard.site import write_site
from seqbench.leaderboard.svg import state_points
from seqbench.records.shipped import shipped_entries
from seqbench.runner.suites import load_suite
from tests.seqbench.leaderboard.conftest import ENTRIES, clone, editing

NASTY = '=1+1 "><img src=x onerror=alert(1)></script> | {{ 7*7 }}'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def site(board):
    clone("gla", "other_gla", description=NASTY, author=NASTY)
    for path in ENTRIES.glob("other_gla/tasks/*"):
        with editing(path) as task:
            task["speed"].update(train_tokens_per_s=5e6, hardware={"device": "cuda", "name": NASTY, "threads": 1})
    Path("leaderboard/README.md").write_text("# Rules\n")
    assert board("build", "--out", "site").code == 0
    return Path("site").resolve()


def test_the_csv_and_the_readme(site, board):
    rows = {row["entry"]: row for row in csv.DictReader((site / "tiny-v1.csv").open(encoding="utf-8"))}
    assert (list(rows)[-1], rows["half"]["rank"], rows["half"]["score"]) == ("half", "unranked", "")
    assert rows["gla"]["rank"] == rows["other_gla"]["rank"]
    assert rows["other_gla"]["description"] == rows["other_gla"]["hardware"] == f"'{NASTY}"
    readme = Path("leaderboard/README.md").read_text(encoding="utf-8")
    assert readme.startswith("# Rules\n")
    assert r"other\_gla" in readme
    assert "5,000,000" not in readme
    shutil.rmtree(ENTRIES / "other_gla")
    (site / "CNAME").touch()
    assert board("build", "--out", "site").code == 0
    assert Path("leaderboard/README.md").read_text(encoding="utf-8").count("### tiny-v1") == 1
    assert [path.name for path in (site / "CNAME", site / "entries/tiny-v1/other_gla.html") if path.exists()] == [
        "CNAME"
    ]


def test_superseded_boards_have_a_page_that_says_what_was_wrong(cli):
    assert cli("leaderboard", "build", "--out", "site").code == 0
    now, earlier = (Path(f"site/{page}.html").read_text(encoding="utf-8") for page in ("index", "superseded"))
    assert 0 < now.index('id="ladder-v2"') < now.index('id="classic-v1"')
    for name in ("ladder-v1", "mini-v1"):
        assert (f'id="{name}"' in now, f'id="{name}"' in earlier) == (False, True)
        assert load_suite(name).note in html.unescape(earlier)


def test_somebody_s_own_page_is_not_replaced(board):
    Path("index.html").write_text("mine")
    assert (board("build", "--out", ".").code, Path("index.html").read_text()) == (2, "mine")


def test_the_csv_keeps_its_released_columns_in_their_places(site):
    released = "rank,entry,score,spread,fixed-kernel,recall and memory,parameters,ESS,TSS,tokens/s,status,hardware,"
    header, *rows = (site / "tiny-v1.csv").read_text(encoding="utf-8").splitlines()
    released += "author,description,cumsum,selective-copy,total TSS,failed,worst rank,"
    assert header == released + "ability.fixed-kernel,ability.recall and memory"
    empty = (site / "paper-v1.csv").read_text(encoding="utf-8")
    assert (empty.count("\n"), ",parameters,ESS,TSS," in empty, ",mqar," in empty) == (1, True, True)
    gla = next(row for row in csv.DictReader([header, *rows]) if row["entry"] == "gla")
    assert [gla[key] for key in ("TSS", "total TSS", "status")] == ["4.0", "32", "self-reported"]


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(browser, tmp_path):
    """A phone's, which must see no error, need no sideways scrolling, and ask for nothing from elsewhere."""
    requests, complaints = [], []
    page = browser.new_page(viewport={"width": 375, "height": 700})
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: complaints.append(what))
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert complaints == []
    assert all(url.startswith(tmp_path.resolve().as_uri()) for url in requests)


def test_the_site_in_a_browser(site, page):
    page.goto((site / "index.html").as_uri())

    def column(number):
        return page.locator(f".scores tbody tr:visible td:nth-child({number})").all_inner_texts()

    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.click(".scores th:has-text('entry') button")
    assert column(2) == ["gla", "half", "mine", "other_gla"]
    for descending in (True, False):
        page.click(".scores th:has-text('score') button")
        assert column(3) == [*sorted(column(3)[:3], reverse=descending), "-"]
    assert "5,000,000" not in column(11)
    page.select_option("select.hardware", label=NASTY)
    assert sorted(column(11)) == ["-", "-", "-", "5,000,000"]
    assert page.locator("svg circle").count() == 2
    assert page.locator("p:has-text('Not shown')").all_inner_texts() == [
        "Not shown: mine, as it shows no operator, so it has no TSS.",
        "Not shown: half, as it lacks some of the suite's tasks.",
    ]
    page.select_option("select.second", "half")
    assert page.locator(".pair tbody tr").first.locator("td").all_inner_texts()[1:] == ["-", "-"]
    page.fill("input", "ONERROR gla")
    assert column(2) == ["other_gla"]
    assert page.locator(".heat tbody tr:visible").count() == 1
    page.click(".scores a:visible")
    assert page.locator("p").first.inner_text() == NASTY
    assert page.locator("pre").first.inner_text() == "seqbench eval --model gla --suite tiny-v1"
    assert page.locator("img").count() == 0


def test_the_ladders_lead_and_any_two_entries_are_compared(cli, page):
    assert cli("leaderboard", "build", "--out", "site").code == 0
    page.goto(Path("site/index.html").resolve().as_uri())
    assert page.locator("h2").all_inner_texts()[:3] == ["ladder-v2", "classic-v1", "frontier-v2"]
    page.click("a[href='superseded.html']")
    ladders, entries = page.locator("#ladder-v1"), shipped_entries("ladder-v1")
    for which, name in (("first", "dlr"), ("second", "attention")):
        ladders.locator(f"select.{which}").select_option(name)
        marked = ladders.locator(f".panels path.{which}").evaluate_all("all => all.map(one => one.dataset.entry)")
        assert marked == [name] * 12
    dlr, attention = (entries[name].submission.tasks["copy"] for name in ("dlr", "attention"))
    cells = ladders.locator(".pair tr:has(th:text-is('copy')) td").all_inner_texts()
    assert cells[1] == f"{attention.mean:.3f} ± {attention.spread:.3f}\n≥64 letters"
    assert cells[2] == f"undecided\n−{attention.mean - dlr.mean:.3f}"
    assert ladders.locator(".heat tr:has(a:text-is('attention')) td").nth(3).inner_text() == "≥64"
    assert page.locator("#frontier-v1 circle").count() == 3 * len(shipped_entries("frontier-v1"))
    assert page.locator("#frontier-v1 .on-frontier[data-entry=attention]").count() >= 1
    assert page.locator("#frontier-v1 .on-frontier[data-entry=dlr]").count() == 0


def board_with(suite, change):
    """The shipped board, after `change` has edited GLA's runs on its first task."""
    entries = copy.deepcopy({name: shipped_entries(suite)[name] for name in ("gla", "dlr")})
    key, task = next(iter(entries["gla"].tasks.items()))
    change(task, entries["gla"].chosen(key))
    (found,) = (each for each in boards([entries["gla"], entries["dlr"]]) if each.rows)
    write_site([found], Path("site"), overwrite=False)
    rows = csv.DictReader(Path(f"site/{suite}.csv").read_text(encoding="utf-8").splitlines())
    return found, next(row for row in rows if row["entry"] == "gla"), Path("site/superseded.html").read_text("utf-8")


@pytest.mark.parametrize(("suite", "dots"), [("ladder-v1", 0), ("frontier-v1", 2)])
def test_a_lower_bound_has_no_dot_and_no_bare_number(cli, suite, dots):
    found, row, index = board_with(suite, lambda task, _: setattr(task.state, "lower_bound", True))
    assert [point.model for point in state_points(found)].count("gla") == dots
    assert row["state"].startswith("at least ")
    assert index.count(f'data-value="">{row["state"]}<') == 2
    assert "gla, as its state is only a lower bound: declare state_size" in index


def test_a_failed_rung_is_marked(cli):
    _, row, index = board_with("ladder-v1", lambda _, seeds: seeds[0].rungs.__setitem__(1, None))
    assert row["failed"] == "recall: failed with no score at 4 pairs"
    assert (row["failed"] in index, index.count("m-5 -5"), index.count(" failed</td>")) == (True, 2, 1)
    assert "failed at 4" in Path("site/entries/ladder-v1/gla.html").read_text(encoding="utf-8")


def test_an_entry_with_a_run_that_lacked_memory_has_no_score_there(cli):
    _, row, _ = board_with("ladder-v1", lambda task, _: setattr(task.runs[0], "status", "out-of-memory"))
    assert [row[key] for key in ("rank", "score", "recall", "parameters", "failed")] == ["unranked", "", "", "", ""]
