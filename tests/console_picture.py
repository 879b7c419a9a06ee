"""Remakes docs/console.png: the example `support` agent during a canary, on a scripted model."""

import asyncio
import tempfile
from pathlib import Path

from browser_support import chromium
from http_support import http_server
from support import ROOT

from treadle.testing import call, eventually

FILE = "agents/support.yaml"
FIRST = (
    (ROOT / FILE).read_text()
    + """\
  rollout: {share: 0.25, min_turns: 40}
  checks:
    - name: Looks an order up first
      input: Where is order 1002?
      expect: {calls: find_order}
    - name: Refunds nothing that is on its way
      input: Refund order 1002.
      expect: {never_calls: refund}
    - name: Says where an order is
      input: Has order 1002 left yet?
      expect: {contains: shipped}
      repeat: 5
"""
)
SECOND = FIRST.replace("and do not try again.", "and ask a colleague.").replace(
    "  tools:\n", "  tools:\n    builtin: [contact_human]\n"
)


async def answer(request):
    await asyncio.sleep(0.4)
    has_looked = request.messages[-1]["role"] == "tool"
    return "It has shipped." if has_looked else call("find_order", {"order": 1002})


async def start_canary(server):
    async def has(field):
        reply = await server.http.get("/treadle/v1/agents/support/deployment")
        return reply.json().get("deployment", {}).get(field)

    server.model.otherwise = answer
    for text, field in ((FIRST, "live"), (SECOND, "canary")):
        server.write(FILE, text)
        await eventually(lambda field=field: has(field))
    await asyncio.gather(*(server.client.ask("Where is order 1002?") for _ in range(90)))


async def main(folder):
    files = {"tools/orders.py": (ROOT / "tools/orders.py").read_text()}
    async with chromium() as browser, http_server(folder, files) as server:
        await start_canary(server)
        size = {"width": 1280, "height": 858}
        page = await browser.new_page(viewport=size, device_scale_factor=1.5)
        await page.goto(f"{server.url}/console/#/agents/support")
        await page.wait_for_selector(".diff")
        await page.screenshot(path=ROOT / "docs" / "console.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
