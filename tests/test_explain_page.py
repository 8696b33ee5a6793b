from pathlib import Path

import pytest
from browser import CHROMIUM, open_tab
from report_plans import DOWN, NORM, UP, make_plan

from shardplan.plan import read_plan
from shardplan.plan.model import Memory
from shardplan.report.explain.page import explain_page

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")

COMMITTED_PLANS = sorted((Path(__file__).parents[1] / "plans").glob("*.json"))


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with open_tab(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture
def show(tab, tmp_path):
    def open_page(plan):
        (tmp_path / "a.html").write_text(explain_page(plan), encoding="utf-8")
        tab.open(tmp_path / "a.html")

    return open_page


def each(tab, selector, expression):
    return tab.evaluate(f"[...document.querySelectorAll({selector!r})].map(e => {expression})")


def test_pages_load_nothing_else_and_log_nothing(tab, show):
    for plan in [make_plan(), *map(read_plan, COMMITTED_PLANS)]:
        show(plan)
        assert len(each(tab, "#step polygon", "0")) == len(Memory.model_fields)
        assert tab.console() == []
        assert len(tab.heard("Network.requestWillBeSent")) == 1


def test_a_broken_page_is_noticed(tab, tmp_path):
    (tmp_path / "a.html").write_text(explain_page(make_plan()).replace("use strict", "x"), "utf-8")
    tab.open(tmp_path / "a.html")
    assert tab.evaluate("typeof sortBy") == "undefined"
    assert tab.console() != []


def test_memory_is_drawn_to_scale_against_the_limit(tab, show):
    show(make_plan())
    (limit,) = each(tab, "line.limit", "e.y1.baseVal.value")
    (floor,) = each(tab, "polygon.parameters", "e.getBBox().y + e.getBBox().height")
    (top,) = each(tab, "polygon.activations", "e.getBBox().y")
    assert (floor - top) / (floor - limit) == pytest.approx(50 / 60, abs=0.005)
    assert each(tab, "polygon.activations", "getComputedStyle(e).fill") != ["rgb(0, 0, 0)"]


def test_the_mesh_marks_rank_zeros_groups(tab, show):
    show(make_plan())
    ranks = [0, 8, *range(8)]
    assert each(tab, "#mesh .member", "e.textContent") == [f"rank {rank}" for rank in ranks]


def test_a_click_sorts_by_value_and_another_reverses(tab, show):
    def click_and_read(column):
        each(tab, f"#ops th:nth-child({column}) button", "e.click()")
        return each(tab, "#ops td:first-child", "e.textContent.split(':')[0]")

    show(make_plan({f"estimate/modules/{DOWN}/compute_s": 2}))
    assert click_and_read(5) == [DOWN, UP, NORM, NORM]  # 2.2 s, 500 ms, 50 ms
    assert click_and_read(5) == [NORM, NORM, UP, DOWN]
    assert click_and_read(1) == [DOWN, UP, NORM, NORM]
    assert tab.console() == []


def test_names_stay_text(tab, show):
    name = '"></title></script><img src=x>&amp;'
    show(make_plan(rename=dict.fromkeys(["layers", "llama", "FSDP"], name)))
    assert each(tab, "img", "0") == []
    assert f"{name}.*.norm ×4" in each(tab, "#modules td:first-child", "e.textContent")
    assert tab.evaluate("document.title").startswith(name)
    assert tab.console() == []
