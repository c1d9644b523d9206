"""The page, as a real browser lays it out."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from specialized_decode.dump.page import to_page

from .dumps import HOSTILE, make_up

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium")

# The page allows no script of its own, so it is looked at from outside, in a frame.
OBSERVER = """<iframe src="page.html" width="1300" height="900" onload="
  const page = this.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
  const shown = () => all('table').filter((table) => table.checkVisibility()).length;
  const folded = shown();
  all('summary').forEach((summary) => summary.click());
  document.body.textContent = JSON.stringify({
    folded, opened: shown(), title: page.title, text: page.body.textContent,
    foreign: all('img, script, link').length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    bars: all('.whole i').map((bar) => [
      bar.className, bar.getBoundingClientRect().width / bar.parentNode.clientWidth,
      page.defaultView.getComputedStyle(bar).backgroundColor]),
  })"></iframe>"""


def look_at(dump, folder):
    (folder / "page.html").write_text(to_page(dump), "utf-8")
    (folder / "observer.html").write_text(OBSERVER)
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags += ["--disable-sync", "--allow-file-access-from-files", f"--user-data-dir={folder / 'profile'}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []  # as root it does not start otherwise
    command = [BROWSER, *flags, "--dump-dom", (folder / "observer.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))


def test_layers_are_folded_until_opened_and_bars_are_to_scale(tmp_path):
    seen = look_at(make_up(), tmp_path)
    assert (seen["folded"], seen["opened"]) == (4, 7) and not seen["overflows"]
    assert [width * 68 for _, width, _ in seen["bars"]] == pytest.approx(
        [2, 10, 4, 11, 4, 12, 4, 13, 4, 3, 1], abs=0.05
    )
    assert seen["bars"][-2][0] == "gap" and all(colour != "rgba(0, 0, 0, 0)" for *_, colour in seen["bars"])
    assert all(
        text in seen["text"] for text in ("68 µs", "8 of 9", "53%", "layers 0-1, 3", "1: it is not routed")
    )


@pytest.mark.parametrize("timed", [False, True])
def test_a_name_is_text(tmp_path, timed):
    seen = look_at(make_up(timed, HOSTILE), tmp_path)
    assert f"{HOSTILE}.0.mixer" in seen["text"] and seen["title"].startswith("=1+1") and not seen["foreign"]
    assert ("has no times" in seen["text"]) != timed
