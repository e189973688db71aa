import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.support.ui import Select, WebDriverWait

from d3gen.report.html import write_page
from d3gen.report.inputs import build_sections, read_input
from d3gen.utils.formatting import escape_controls

STATE = """return [...document.querySelectorAll(".tokens .token:not(.tail)")]
    .map(token => token.classList.contains("masked") ? "_" : token.textContent).join("")"""


@pytest.fixture(scope="module")
def browser():
    driver = shutil.which("chromedriver")
    if not driver or not shutil.which("chromium"):
        pytest.skip("needs Chromium: apt-get install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for argument in (
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def open_report(browser, tmp_path):
    def open_report(*paths):
        write_page(tmp_path / "page.html", build_sections([read_input(path) for path in paths]))
        browser.get((tmp_path / "page.html").as_uri())
        return lambda selector: browser.find_element("css selector", selector)

    yield open_report
    assert browser.get_log("browser") == []


def test_player_steps_plays_and_recolors(browser, open_report, example_run):
    find = open_report(example_run)

    def get_colors():
        return [
            token.value_of_css_property("background-color")
            for token in find(".tokens").find_elements("xpath", "*")
        ]

    states = [browser.execute_script(STATE)]
    for _ in range(5):
        find("[name=back]").click()
        states.append(browser.execute_script(STATE))
    assert states == ["123", "113", "133", "_33", "___", "___"]
    find("[name=forward]").click()
    assert find("output").text == "1 of 4 steps · 2 tokens"

    find("[name=play]").click()
    WebDriverWait(browser, 30).until(lambda _: find("output").text.startswith("4 of 4"))
    assert find("[name=play]").text == "Play"
    assert find(".tokens .edited").text == "2"
    assert 'step 2: "3" edited to "1"' in find(".tokens .edited").get_attribute("title")

    by_step = get_colors()
    Select(find("[name=colour]")).select_by_value("confidence")
    assert by_step[0] != by_step[1] == by_step[2]
    assert len(set(get_colors()[:3])) == 3

    find("[name=step]").send_keys(webdriver.Keys.HOME)
    assert browser.execute_script(STATE) == "___"
    Select(find("[name=attempt]")).select_by_visible_text("wrong · id 2 · pass 1")
    assert (browser.execute_script(STATE), find(".badge").text) == ("wrong", "wrong")


def test_sections_escape_text_and_fit_small_screen(
    browser, open_report, example_run, result_files, malicious_text
):
    find = open_report(example_run, example_run, result_files["bench.json"], *result_files.values())
    Select(find("[name=attempt]")).select_by_index(1)
    assert find(".question").get_property("textContent") == escape_controls(malicious_text)
    assert browser.execute_script(STATE).startswith(escape_controls(malicious_text))
    for section in browser.find_elements("css selector", "section")[1:]:
        assert escape_controls(malicious_text) in section.get_property("textContent")
    assert "owned" not in browser.title
    assert browser.execute_script("return [document.images.length, document.scripts.length]") == [0, 3]
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []

    phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
    strokes = set()
    for scheme in ("light", "dark"):
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        strokes.add(find("svg [style*='stroke: var(--series-0)']").value_of_css_property("stroke"))
    assert len(strokes) == 2
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
