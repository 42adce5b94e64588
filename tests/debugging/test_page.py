"""The HTML report, in real Chromium."""

import shutil

import pytest
import tiny
from playwright.sync_api import sync_playwright

import octavo

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = '</script><img src=x onerror="document.title=1"> & {{report}} <!-- the cat'


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
def test_the_page_plots_sorts_and_shows_text_as_text(folders, tmp_path):
    rough = octavo.Recipe(
        "float", [{"module": "*.layer.1.output.dense", "weight": "int2"}, {"module": "classifier", "weight": "int2"}]
    )
    with pytest.warns(octavo.AccuracyWarning):
        model = octavo.compile(folders.folder("tagger"), recipe=rough)
    report = octavo.compare(folders.folder("tagger"), model, [MARKUP, *tiny.TEXTS])
    report.save(tmp_path / "report.html")
    assert report.changed[0].text == MARKUP
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
        page, problems, requests = browser.new_page(), [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())

        def column(place):
            return page.locator(f"#layers tbody td:nth-child({place})").all_inner_texts()

        assert f"{report.sqnr:.1f} dB" in page.inner_text("h1")
        assert page.inner_text("#names") == "tagger (float with 2 rules) against tagger (float)"
        assert report.advice[0].text in page.inner_text("#advice") and page.inner_text("h2") == "What to change"
        page.click("#advice summary")
        with page.expect_download() as download:
            page.click("#advice a")
        assert octavo.Recipe.load(download.value.path()) == report.advice[0].recipe
        assert page.locator("#layers tbody tr:visible").count() == 2
        page.click("#show-exact")
        assert column(2) == [layer.title for layer in report.culprits]
        assert page.inner_text("#detail-name").startswith(report.culprits[0].title)
        assert page.locator("#depth circle").count() == page.locator("#shares rect").count() == 2
        page.click("#layers th:first-child")
        assert column(2) == [layer.title for layer in report.layers]
        page.click("#layers th:has-text('ms')")
        page.click("#layers th:has-text('ms')")
        assert list(map(float, column(9))) == sorted(map(float, column(9)), reverse=True)
        drawn = page.inner_html("#histogram")
        page.click("#layers tbody tr:has-text('word_embeddings')")
        assert "word_embeddings" in page.inner_text("#detail-name") and page.inner_html("#histogram") != drawn
        assert page.locator("#output-channels path").count() == 4
        assert MARKUP in page.locator("#inputs td").all_text_contents() and not page.locator("img").count()
        assert (page.title(), problems, len(requests)) == ("Octavo comparison", [], 1)
        browser.close()
