"""Debian's Chromium, headless and with JavaScript off."""

import shutil

from selenium import webdriver
from selenium.webdriver.chrome.service import Service


def start_chromium():
    driver = shutil.which("chromedriver")
    assert driver, "install chromium and chromium-driver, as scripts/test does"
    options = webdriver.ChromeOptions()
    if binary := shutil.which("chromium"):
        options.binary_location = binary
    for flag in (
        "--headless",
        "--no-sandbox",  # Its own sandbox does not start as root.
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--window-size=1280,900",
    ):
        options.add_argument(flag)
    options.add_experimental_option(
        "prefs", {"profile.managed_default_content_settings.javascript": 2}
    )
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, Service(driver))
