"""The report page, in headless Chromium."""

import re

import pytest
from jobgen import Layout, Spec, generate
from jobgen.sketch import Sketch

from frnccl.trace.layout import Op
from tests.trace import dumps

MARKUP = '</script><img src=x onerror="console.log(1)"><b id="forged">'

# The lowest ratio of any visible text to its background, as WCAG defines it.
LOWEST_CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (value) => ((value /= 255) <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  const luminance = ([r, g, b]) => 0.05 + 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
  const behind = (node) => {
    const colour = channels(getComputedStyle(node).backgroundColor);
    return colour[3] === 0 ? behind(node.parentElement) : colour;
  };
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  const ratios = [...document.querySelectorAll("main *")].filter(hasText).map((node) => {
    const ratio = luminance(channels(getComputedStyle(node).color)) / luminance(behind(node));
    return Math.max(ratio, 1 / ratio);
  });
  return Math.min(...ratios);
}"""


@pytest.fixture
def hung(tmp_path):
    """On two hosts, ranks 4, 6 and 7 wait for rank 5, and the rest wait for all four."""
    job = Sketch(8, hosts=2)
    tp = job.group(range(4, 8), "tp")
    job.steps(3, line=11)
    job.post([4, 6, 7], group=tp, line=24)
    job.post(range(4), line=30)
    job.wait(20)
    return job.write(tmp_path / "hung")


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


@pytest.mark.parametrize("scripts", [True, False])
def test_the_verdict_comes_first_even_without_scripts(open_report, hung, scripts):
    page = open_report(hung, java_script_enabled=scripts)
    assert texts(page, "main > :first-child h1") == ["Rank 5 never issued all_reduce #1 on tp [4-7]"]
    assert "node1, pid 1005" in page.inner_text(".verdict")


def test_like_ranks_share_a_box_and_the_culprit_is_marked_without_colour(open_report, hung):
    page = open_report(hung)
    assert texts(page, "#waits .node b") == ["✕ Rank 5", "4 ranks: 0-3", "3 ranks: 4, 6, 7"]
    assert page.locator("#waits svg > path").count() == 2
    assert texts(page, "#map .host") == ["node0 0 1 2 3", "node1 4 ✕ 5 6 7"]
    assert texts(page, "#operations tbody th b") == ["✕ Rank 5", "Ranks 4, 6-7", "Ranks 0-3"]
    assert texts(page, "#operations tbody td.anchor")[:2] == ["✕ issued nothing more", "○ all_reduce #1 · tp"]


def test_clicking_a_rank_shows_its_records(open_report, hung):
    page = open_report(hung)
    page.click("#map .rank:text-is('6')")
    assert "Rank 6 only waiting · node1 · pid 1006" in texts(page, "dialog header")[0]
    assert len(texts(page, "dialog tbody tr")) == 4
    assert texts(page, "dialog tr.anchor") == ["tp all_reduce #1 float32[16] ○ started train.py:24 in step"]
    page.keyboard.press("Escape")
    page.fill("#map input", "5")
    page.keyboard.press("Enter")
    assert texts(page, "dialog h2") == ["Rank 5"]


def test_the_culprits_stack_stands_beside_the_majoritys(open_report, tmp_path):
    job = Sketch(4)
    job.post([0, 1, 3], line=24)
    job.post([2], Op.BARRIER, line=31)
    page = open_report(job.write(tmp_path / "job"))
    assert texts(page, "#stacks h3") == ["✕ Rank 2 called barrier from", "Ranks 0, 1, 3 called all_reduce from"]
    assert texts(page, "#stacks .parts") == ["/job/train.py:31 in step", "/job/train.py:24 in step"]


def test_a_batch_opens_into_its_members(open_report, tmp_path):
    (culprit,) = generate(Spec(Layout(tp=3, dp=3), ("member",)), tmp_path / "job").culprits
    page = open_report(tmp_path / "job")
    assert texts(page, "#operations tbody th b")[0] == f"✕ Rank {culprit}"
    odd, usual = (texts(page, f"#operations tbody tr:nth-child({row}) .anchor .member") for row in (1, 2))
    assert [own == theirs for own, theirs in zip(odd, usual, strict=True)] == [True, False, True]
    page.click("#operations .anchor summary")
    assert not page.locator("#operations .anchor .member").first.is_visible()


def test_a_straggler_has_the_tallest_bar(open_report, tmp_path):
    (culprit,) = generate(Spec(Layout(tp=2, dp=4), ("straggler",)), tmp_path / "job").culprits
    heights = [bar.bounding_box()["height"] for bar in open_report(tmp_path / "job").locator(".bars i").all()]
    assert heights.index(max(heights)) == culprit


def test_stock_dumps_and_healthy_jobs_have_a_page(open_report, tmp_path):
    documents = dumps.hang()
    documents[2] = None
    page = open_report(dumps.write(tmp_path / "dead", documents))
    page.click("#map .host .untraced")
    assert "It left no readable trace." in page.inner_text("dialog")
    page = open_report(dumps.write(tmp_path / "fine", dumps.hang(culprit=None)))
    assert texts(page, "h1") == ["Nothing is wrong"]
    assert not page.is_visible("#waits")


def test_text_from_traces_stays_text(open_report, tmp_path):
    job = Sketch(3)
    job.post([0, 1], group=job.group(range(3), MARKUP))
    job.end([0, 1], host=MARKUP)
    job.fail([2], f"ValueError: {MARKUP}")
    page = open_report(job.write(tmp_path / "<img src=x>"))
    page.click("#map .host .rank")
    assert page.locator("img, #forged").count() == 0
    for part in ("h1", "#map", "#operations", "dialog"):
        assert MARKUP in page.text_content(part)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_can_be_read_in_both_schemes(open_report, hung, scheme):
    page = open_report(hung, color_scheme=scheme)
    red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red > 128) == (scheme == "light")
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5


def test_a_narrow_window_needs_no_sideways_scrolling(open_report, hung):
    page = open_report(hung, viewport={"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


@pytest.mark.parametrize("dp", [16, pytest.param(512, marks=pytest.mark.slow)])
def test_a_large_job_stays_small_and_short(open_report, tmp_path, dp):
    layout = Layout(tp=8, dp=dp, pp=4, layers=1)
    (culprit,) = generate(Spec(layout, ("missing",), records=60), tmp_path / "job").culprits
    page = open_report(tmp_path / "job")
    assert page.size < 5 << 20
    assert page.evaluate("document.body.scrollHeight") < 3200
    assert page.locator("#map .overview i").count() == layout.size
    page.click("#map .overview .culprit")
    assert texts(page, "dialog h2") == [f"Rank {culprit}"]
