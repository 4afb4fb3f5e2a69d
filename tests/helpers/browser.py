"""Open a report in headless Chromium, and read its elements."""

import os
import shutil
from contextlib import contextmanager

import pytest

PHONE_MAX_WIDTH = 700
FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
needs_browser = pytest.mark.skipif(
    not shutil.which("chromedriver"), reason="needs chromium and chromedriver on the PATH"
)


class Page:
    """A browser's tab on a screen of this width."""

    def __init__(self, browser, width):
        self.browser = browser
        self.width = width

    def open(self, path):
        self.browser.get(path.as_uri())

    def evaluate(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def find_all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def find(self, selector):
        return self.find_all(selector)[0]

    def texts(self, selector):
        return [node.get_attribute("textContent") for node in self.find_all(selector)]

    def column(self, title):
        """Return the cells of this column in the table of the group that is shown."""
        return self.texts(f"#rows td[data-title='{title}']")

    def choose(self, menu, value):
        self.evaluate("arguments[0].value = arguments[1]; arguments[0].onchange()", self.find(f"#{menu}"), value)


@contextmanager
def open_browser(width, profile_folder):
    """Yield a `Page`. A narrow screen is a touch screen."""
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (*FLAGS, f"--user-data-dir={profile_folder}"):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    screen = {"width": width, "height": 800, "pixelRatio": 1, "touch": width < PHONE_MAX_WIDTH}
    options.add_experimental_option("mobileEmulation", {"deviceMetrics": screen})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield Page(browser, width)
