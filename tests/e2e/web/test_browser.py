"""An operator's whole errand, in real Chromium with JavaScript off."""

from selenium.webdriver.common.by import By

from tests.support.chromium import start_chromium
from tests.support.pages import CHART
from tests.support.server import KEY, PATIENCE

FIXED = """print(totals[2])
charge(cents=250, note="late fee")
"""


def test_mend_a_failed_run(server, tools):
    steps = ["totals = [40, 75, 110]\ncharge(cents=4200)", "print(totals[3])", CHART, "'all paid'"]
    failed = server.script(*steps, tools=["charge"])
    assert failed["status"] == "failed"

    with start_chromium() as browser:
        # Looking for something waits for it, through page loads and the page's own refreshes.
        browser.implicitly_wait(PATIENCE)

        def find(tag, words):
            return browser.find_element(By.XPATH, f"//{tag}[contains(., '{words}')]")

        browser.get("data:text/html,<title>off</title><script>document.title = 'on'</script>")
        assert browser.title == "off"

        browser.get(server.url)
        browser.find_element(By.NAME, "key").send_keys(f"{KEY}\n")
        find("a", "IndexError: list index out of range, in step 2").click()
        find("a", "Script").click()
        assert "IndexError" in find("section", "Failed at").text

        browser.find_element(By.LINK_TEXT, "Fork").click()
        editor = browser.find_element(By.NAME, "code")
        assert editor.get_property("value") == "print(totals[3])"
        assert '"cents": 4200' in find("aside", "Kept").text
        editor.clear()
        editor.send_keys(FIXED)
        find("button", "Fork with this code").click()

        approve = find("button", "Approve")
        assert '{"cents": 250, "note": "late fee"}' in find("section", "asks to make a call").text
        assert [request.json["cents"] for request in tools.requests] == [4200]
        approve.click()

        assert "all paid" in find("section[h2='Answer']", "1 write reused").text
        find("button", "Promote").click()
        find("span", "promoted by admin")
        browser.refresh()
        chart = browser.find_element(By.CSS_SELECTOR, "img[alt='chart.png']")
        assert chart.get_property("naturalWidth") == 240
        fork = {"id": browser.current_url.split("/")[-1].split("#")[0]}

        browser.find_element(By.XPATH, "//button[.='Sign out']").click()
        browser.find_element(By.NAME, "key")
        assert not [line for line in browser.get_log("browser") if line["source"] == "security"]

    assert [request.json["cents"] for request in tools.requests] == [4200, 250]
    assert server.steps(fork)[1]["executed_code"] == FIXED
    assert server.items(f"/v1/runs/{fork['id']}/artifacts")[0]["status"] == "promoted"
