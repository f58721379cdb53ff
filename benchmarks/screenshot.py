"""Takes the README's screenshot from a running server, with one of the playground's examples.

python -m benchmarks.screenshot URL docs/playground.png [EXAMPLE]

EXAMPLE is a key of EXAMPLES in the playground's examples.js. The default, `receipt`, shows the plain reply,
the abstained reply and their tables of fields.
"""

import shutil
import sys

from playwright.sync_api import expect, sync_playwright

# In pixels.
WIDTH, BOTTOM_MARGIN = 1280, 8


def main(url, output, example="receipt"):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 1000})
        page.goto(url)
        page.click(f"[value='{example}']")
        expect(page.locator("#preview")).to_be_visible()
        page.click("#ask")
        expect(page.locator("#stop")).to_be_enabled()
        expect(page.locator("#stop")).to_be_disabled(timeout=300_000)
        expect(page.locator(".error")).to_have_count(0)
        # Crops the settings, which are below the Ask button.
        boxes = [page.locator(selector).bounding_box() for selector in ("#ask", "#results")]
        height = max(box["y"] + box["height"] for box in boxes) + BOTTOM_MARGIN
        page.screenshot(path=output, full_page=True, clip={"x": 0, "y": 0, "width": WIDTH, "height": height})


if __name__ == "__main__":
    main(*sys.argv[1:])
