"""The report of `explain --html`. The browser tests need `chromium` and `chromedriver` on the path."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from tests.plugins.tools.cli_runner import run_command, run_for_error, write_model
from tests.support.models import parse_model

MARKUP_NAME = '</script><!--<img src=x onerror="document.title=1">$script'
BROWSER_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --window-size=1400,900"""


def write_page(block_count):
    """Each block has four nodes, of which a pass removes one. The CPU provider does not support the last node."""
    block = "[exp{0}] a{0} = Exp(v{0}) [dead{0}] d{0} = Neg(a{0}) [sum{0}] b{0} = Add(a{0}, v{0}) v{1} = Softmax(b{0})"
    body = " ".join(block.format(index, index + 1) for index in range(block_count))
    model = parse_model(f"g (float[8, 64] v0) => (y) {{ {body} y = Cast<to = 8>(v{block_count}) }}")
    model.graph.node[-1].name = MARKUP_NAME
    write_model(model)
    run_command("explain model.onnx --runs 1 --html page.html")
    return Path("page.html").absolute()


def test_names_are_embedded_only_as_json():
    page = write_page(1).read_text()
    assert "<img" not in page and not re.search("(src|href)=[\"']|url\\(|https?:", page)
    data = re.search('type="application/json">(.*?)</script>', page)[1]
    assert json.loads(data)["nodes"][-1]["name"] == MARKUP_NAME
    assert "must end in .html" in run_for_error("explain model.onnx --html model.onnx")


@pytest.fixture
def browser(tmp_path):
    browser_path = shutil.which("chromium")
    driver_path = shutil.which("chromedriver")
    if not (browser_path and driver_path):
        pytest.skip("chromium and chromedriver are not on the path")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    root_flags = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in [*BROWSER_FLAGS.split(), f"--user-data-dir={tmp_path / 'browser'}", *root_flags]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver:
        yield driver


@pytest.mark.full
def test_a_thousand_nodes_can_be_searched_and_selected(browser):
    def find_element(selector):
        return browser.find_element("css selector", selector)

    def count_elements(selector):
        return browser.execute_script("return document.querySelectorAll(arguments[0]).length", selector)

    def is_in_viewport(selector):
        viewport = find_element("#graph-view").rect
        box = find_element(selector).rect
        return viewport["y"] <= box["y"] <= viewport["y"] + viewport["height"]

    def search_nodes(text):
        find_element("#search").clear()
        find_element("#search").send_keys(text, "\n")

    browser.get(write_page(250).as_uri())
    assert (find_element("#count").text, count_elements(".node")) == ("1001 of 1001 nodes", 751)

    search_nodes("SUM200")
    assert (find_element("#count").text, count_elements(".node.match")) == ("1 of 1001 nodes", 1)
    assert "Ran on CPU." in find_element("#details").text
    assert is_in_viewport(".node.selected")
    assert count_elements(".span.selected")
    assert count_elements(".node.same-kernel") > 1
    assert count_elements(".edge.selected") == 3

    search_nodes("dead17")
    assert "Removed by DeadCodeElimination." in find_element("#details").text
    assert count_elements(".node") == 1001
    assert is_in_viewport(".node.selected")

    find_element(".span.provider-1").click()
    assert "NumPy" in find_element("#details").text
    assert is_in_viewport(".node.same-kernel")
    find_element(".node.same-kernel").click()
    assert MARKUP_NAME in find_element("#details").text and "CPU does not support" in find_element("#details").text

    find_element("#search").send_keys("\ue00c")  # Escape
    assert find_element("#details h2").text == "Overview"
    find_element("[data-query=DeadCodeElimination]").click()
    assert find_element("#count").text == "250 of 1001 nodes"

    assert (browser.title, count_elements("img"), browser.get_log("browser")) == ("model.onnx", 0, [])
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
