"""The console in a real Chromium, against a real server that needs tokens."""

import asyncio
import re
from urllib.parse import quote, urlsplit

import pytest
import pytest_asyncio
from access_support import make_key, team_server
from browser_support import chromium
from playwright.async_api import expect
from routing_support import fresh
from sharing_support import module_fixture, shares_server
from support import ROOT, agent_file
from workflow_support import line, workflows

from treadle._proto.treadle.v1 import access_pb2, agents_pb2, deployments_pb2, runs_pb2
from treadle.testing import Failure, Reply, call, eventually

pytestmark = [pytest.mark.slow, shares_server]
expect.set_options(timeout=20_000)

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
REFUND = call("refund", {"order": 1001, "euros": 1, "reason": "Broken"})
ECHO = '''
import asyncio
import treadle

@treadle.tool(read_only=True)
def echo(text: str) -> str:
    """Say it back."""
    return text

@treadle.tool(timeout=0.01, on_unknown="ask")
async def ship() -> str:
    """Never says how it went."""
    await asyncio.Event().wait()
'''


def is_ours(url):
    return urlsplit(url).hostname in ("127.0.0.1", "localhost")


def marked_agent(prompt):
    return agent_file(MARKUP, prompt, tools={"custom": [{"implementation": "tools/echo.py:echo"}]})


@module_fixture
async def browser():
    async with chromium() as browser:
        yield browser


@module_fixture
async def server(browser, tmp_path_factory):
    files = {path: (ROOT / path).read_text() for path in ("agents/support.yaml", "tools/orders.py")}
    files |= workflows(
        gated=line({"agent_id": "default", "hitl_gate": {"prompt_template": "Good?"}}, "support")
    )
    files |= {
        "agents/default.yaml": agent_file("default", tools=["contact_human"]),
        "agents/unpriced.yaml": agent_file("unpriced", llm={"provider": "openai", "model": "own"}),
        "agents/marked.yaml": marked_agent("Be brief."),
        "agents/edited.yaml": agent_file("edited", "First."),
        "agents/tried.yaml": agent_file("tried", "First."),
        "agents/typo.yaml": agent_file("typo", sytem_prompt="Oops."),
        "agents/shipper.yaml": agent_file(
            "shipper", tools={"custom": [{"implementation": "tools/echo.py:ship"}]}
        ),
        "agents/author.yaml": agent_file("author", tools=["agent_management"]),
        "agents/raced.yaml": agent_file("raced", "First."),
        "tools/echo.py": ECHO,
    }
    async with team_server(tmp_path_factory.mktemp("console"), files, http=True) as server:
        yield server
        assert "Traceback" not in server.log, server.log


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser, server):
    """Fails the test on any error in the page, but for the statuses in `page.expected`."""
    async with await browser.new_context() as context:
        page, errors = await context.new_page(), []
        page.expected = []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("dialog", lambda dialog: errors.append("a script opened a dialog"))
        # Chromium reports a violation of the content security policy here too.
        page.on("console", lambda said: said.type == "error" and errors.append(said.text))
        page.on("request", lambda sent: is_ours(sent.url) or errors.append(sent.url))
        await page.clock.install()  # so that a test can skip the wait for the next poll
        yield page
        assert [each for each in errors if not any(text in each for text in page.expected)] == []


async def enter(page, server, user, place):
    await page.add_init_script(f"sessionStorage.setItem('treadle.token', '{server.tokens[user]}')")
    await page.goto(f"{server.url}/console/#/{place}")
    await expect(page.locator("h1")).to_be_visible()


async def go(page, place, title):
    await page.evaluate(
        """place => new Promise(done => {
        addEventListener("hashchange", () => done(), {once: true});
        location.hash = place;
    })""",
        f"#/{place}",
    )
    await expect(page.locator("main:not([aria-busy]) h1")).to_have_text(title)


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


async def held(server, user, step, agent):
    server.model.will(step)
    turn = await server.clients[user].start("Please", agent=agent)

    async def asked():
        return (await server.clients[user].get_turn(turn.id)).approvals

    await eventually(asked)
    return turn


async def live_file(server, name):
    files = server.clients["olga"].agents.ExportAgent(agents_pb2.ExportAgentRequest(agent=name))
    entry, *_ = [each.content.decode() async for each in files]
    return entry


async def deploy(server, name, path, text):
    async def is_live():
        return await live_file(server, name) == text

    server.write(path, text)
    await eventually(is_live)


async def audit(server):
    wanted = access_pb2.ListAuditEventsRequest(limit=500)
    return list((await server.clients["olga"].access.ListAuditEvents(wanted)).events)


async def test_a_chat_streams_shows_its_tool_call_and_goes_on_after_a_reload(page, server):
    hold = asyncio.Event()
    server.model.will(
        call("find_order", {"order": 1001}), Reply("It was **delivered**.", hold=hold)
    )
    await enter(page, server, "ada", "chat")
    await page.get_by_label("Agent").select_option("support")
    await say(page, "Where is order 1001?")

    await expect(page.locator(".reply")).to_have_text("It")
    await page.get_by_text("find_order").click()
    await expect(page.locator(".step .inside")).to_contain_text(
        re.compile("order1001.*Clay teapot")
    )
    await page.reload()  # in the middle of the reply
    await expect(page.locator(".reply")).to_have_text("It")
    hold.set()
    await expect(page.locator(".reply strong")).to_have_text("delivered")
    await expect(button(page, "Stop")).to_be_hidden()
    live = await page.locator(".turn").text_content()

    await page.reload()
    await expect(page.locator(".turn")).to_have_text(live)
    await say(page, "Thanks")
    await expect(page.locator(".reply").last).to_have_text("Done.")
    assert server.model.requests[-1].texts[0] == "Where is order 1001?"
    assert "refund" in server.model.requests[-1].tools


async def test_a_turn_can_be_stopped_and_a_failure_is_explained(page, server):
    server.model.will(Reply("Once upon a time", hold=asyncio.Event()), Failure(401))
    await enter(page, server, "ada", "chat")
    await say(page, "A story")
    await expect(page.locator(".reply")).to_have_text("Once")

    await button(page, "Stop").click()
    await expect(page.locator(".turn-foot .badge")).to_have_text("cancelled")
    await expect(page.get_by_label("Message")).to_be_focused()
    await say(page, "Another")
    await expect(page.locator(".turn-foot .notice")).to_contain_text("HTTP 401")


async def test_a_message_whose_reply_was_lost_is_taken_once(page, server):
    async def lose_the_reply(route):
        await route.fetch()
        await route.abort()

    page.expected, text = ["ERR_FAILED"], fresh()
    await enter(page, server, "ada", "chat")
    await page.route("**/treadle/v1/turns", lose_the_reply, times=1)
    await say(page, text)

    await expect(page.locator(".reply")).to_have_text("Done.")
    assert sum(text in each.texts for each in server.model.requests) == 1


async def test_a_held_call_is_approved_in_the_chat(page, server):
    server.model.will(REFUND, lambda request: request.texts[-1])
    await enter(page, server, "pat", "chat?agent=support")
    await say(page, "Refund it")

    await expect(page.locator(".approval")).to_contain_text("support wants to run refund")
    await button(page, "Approve").click()

    await expect(page.locator(".reply")).to_contain_text("Refunded 1.00 euros")
    await expect(page.locator(".approval")).to_contain_text("Decided by pat")


async def test_a_drafted_agent_is_shown_once_and_whole_and_goes_live(page, server):
    draft = agent_file("drafted", tools=["contact_human"]) + f"\n# {MARKUP} {'long ' * 5000}end\n"
    order = call("agent_management", {"action": "create_agent", "config": draft})
    turn = await held(server, "ada", order, "author")
    await enter(page, server, "pat", "approvals")

    await expect(page.locator(".question")).to_contain_text("New tool: contact_human.")
    lines = page.locator(".approval .line > :last-child")
    assert await lines.all_text_contents() == draft.splitlines()
    assert (await page.locator(".approval").text_content()).count("apiVersion") == 1
    await button(page, "Approve").click()
    await server.clients["ada"].wait(turn.id)
    assert await live_file(server, "drafted") == draft


async def test_only_a_number_that_would_be_rounded_leaves_arguments_as_json(page, server):
    digits = 12345678123456789
    server.model.will(
        call("find_order", {"order": f'"{digits}'}), call("find_order", {"order": digits})
    )
    await enter(page, server, "ada", "chat?agent=support")
    await say(page, "Find it")

    await expect(page.locator(".reply")).to_have_text("Done.")
    await expect(page.locator(".step .pairs")).to_have_text(f'order"{digits}')
    await expect(page.locator(".step .inside").last).to_contain_text(f'{{"order": {digits}}}')


async def test_a_link_cannot_hide_or_reverse_its_host(page, server):
    server.model.will("https://a.test/ https://a.test@b.test/ \u202e[docs\u202e](https://c.test/)")
    await enter(page, server, "ada", "chat")
    await say(page, "Links")

    await expect(page.locator(".reply .muted")).to_have_text(["(b.test)", "(c.test)"])
    lefts = await page.locator(".reply .muted").last.evaluate("""shown => {
        const texts = document.createTreeWalker(shown, NodeFilter.SHOW_TEXT), range = new Range();
        while (texts.nextNode() && !texts.currentNode.data.includes("c.test"));
        return [2, 3].map(at => {
            range.setStart(texts.currentNode, at);
            range.setEnd(texts.currentNode, at + 1);
            return range.getBoundingClientRect().left;
        });
    }""")
    assert lefts[0] < lefts[1]


async def test_the_inbox_fills_by_itself_and_decides_for_other_users(page, server):
    await enter(page, server, "pat", "approvals")
    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    refund = await held(server, "ada", REFUND, "support")
    await page.clock.run_for(5000)
    await page.get_by_label("Reason").fill("No receipt")

    question = await held(server, "bob", call("contact_human", {"question": "Which?"}), "default")
    await page.clock.run_for(5000)
    await expect(page.locator(".count")).to_have_text("2 waiting")
    await page.get_by_label("Your answer").fill("The blue one")
    await button(page, "Answer").click()
    await server.clients["bob"].wait(question.id)
    assert "The blue one" in server.model.requests[-1].texts[-1]

    await button(page, "Deny").first.click()
    await server.clients["ada"].wait(refund.id)
    assert "No receipt" in server.model.requests[-1].texts[-1]
    await expect(page.locator(".count")).to_be_hidden()


async def test_an_unknown_outcome_is_resolved(page, server):
    turn = await held(server, "ada", call("ship"), "shipper")
    await enter(page, server, "olga", "approvals")
    await expect(page.locator(".approval")).to_contain_text("does not know how ship ended")
    await page.get_by_label("Its result").fill("Parcel 7")
    await button(page, "It worked").click()

    await server.clients["ada"].wait(turn.id)
    assert "Parcel 7" in server.model.requests[-1].texts[-1]


async def test_a_caller_is_told_what_needs_another_role(page, server):
    turn, before = await held(server, "bob", REFUND, "support"), await audit(server)
    await enter(page, server, "bob", "approvals")
    await expect(page.locator(".approval")).to_contain_text(
        "waits for someone with the role approver"
    )
    await expect(button(page, "Approve")).to_have_count(0)
    await server.clients["bob"].cancel(turn.id)

    for place, title in (
        ("agents/support", "support"),
        (f"sessions/{turn.session_id}?tab=context", turn.session_id),
    ):
        await go(page, place, title)
        await expect(page.get_by_text("Only operators see")).to_be_visible()
    for place, title in (
        ("agents", "Agents"),
        ("sessions", "Sessions"),
        ("runs", "Workflow runs"),
        ("usage", "Usage"),
    ):
        await go(page, place, title)
    assert await audit(server) == before  # so nothing was refused


async def test_a_rollback_shows_its_diff_and_waits_for_a_yes(page, server):
    second = agent_file("edited", "Second.", tools=["contact_human"])
    await deploy(server, "edited", "agents/edited.yaml", second)
    await enter(page, server, "olga", "agents")
    await expect(page.locator(".problems")).to_contain_text("agents/typo.yaml:7")
    await go(page, "agents/typo", "typo")
    await expect(page.locator(".figures")).to_contain_text("No file was accepted")
    await page.go_back()
    await page.get_by_role("link", name="edited", exact=True).click()
    await expect(page.locator("del")).to_contain_text("First.")
    await expect(page.locator(".notice.warn")).to_contain_text("contact_human")

    await button(page, "Roll back").press("Enter")
    await expect(button(page, "Cancel")).to_be_focused()
    await page.keyboard.press("Escape")
    await expect(button(page, "Roll back")).to_be_focused()
    assert await live_file(server, "edited") == second

    await page.keyboard.press("Enter")
    await expect(page.locator("dialog ins")).to_contain_text("First.")
    await button(page.get_by_role("dialog"), "Roll back").click()
    await expect(page.get_by_text("agents/edited.yaml is not what is live")).to_be_visible()
    await server.clients["ada"].ask("Hi", agent="edited")
    assert "First." in server.model.requests[-1].system


async def test_a_failed_check_is_shown_and_canaries_are_withdrawn_and_promoted(page, server):
    def edit(wanted):
        check = {"name": "is polite", "input": "Hi", "expect": {"contains": wanted}}
        return agent_file("tried", checks=[check], rollout={"share": 0.5, "min_turns": 50})

    async def shows(text):
        await page.clock.run_for(4000)
        return await page.get_by_text(text).count()

    await enter(page, server, "olga", "agents/tried")
    server.write("agents/tried.yaml", edit("please"))
    await eventually(lambda: shows("0 of 1 passed"))
    await expect(page.locator(".check.bad")).to_contain_text(re.compile("is polite.*please.*Done"))

    server.write("agents/tried.yaml", edit("one"))
    await eventually(lambda: shows("0 of 50 turns"))
    await button(page, "Withdraw canary").click()
    async with page.expect_request("**/*:rollback") as sent:
        await button(page, "Withdraw").click()
    live = await page.locator(".figures .hash").first.get_attribute("title")
    assert (await sent.value).post_data_json == {"revision": live}
    await expect(button(page, "Withdraw canary")).to_have_count(0)

    server.write("agents/tried.yaml", edit("Done"))
    await eventually(lambda: shows("0 of 50 turns"))
    await button(page, "Promote").click()
    await button(page.get_by_role("dialog"), "Promote").click()
    await expect(page.get_by_text("Nothing is on its way")).to_be_visible()
    assert await live_file(server, "tried") == edit("Done")


async def test_a_dialog_acts_only_on_the_revision_that_it_showed(page, server):
    async def offer(stage, prompt, **spec):
        async def has_arrived():
            wanted = deployments_pb2.GetDeploymentRequest(agent="raced")
            now = (await server.clients["olga"].deployments.GetDeployment(wanted)).deployment
            return now.stage == stage and now.candidate not in seen and now.candidate

        server.write("agents/raced.yaml", agent_file("raced", prompt, **spec))
        seen.append(await eventually(has_arrived))

    async def replace_the_canary(route):
        await offer("canary", "Fourth.", rollout={"share": 0.5})
        await route.continue_()

    page.expected, seen, dialog = ["409"], [], page.get_by_role("dialog")
    await deploy(server, "raced", "agents/raced.yaml", agent_file("raced", "Second."))
    await offer("canary", "Third.", rollout={"share": 0.5})
    await enter(page, server, "olga", "agents/raced")
    await page.route("**/*:promote", replace_the_canary)
    await button(page, "Promote").click()
    await button(dialog, "Promote").click()
    await expect(dialog).to_contain_text("not the canary")

    await offer("failed", "Fifth.", checks=[{"name": "x", "input": "Hi", "expect": {"calls": "x"}}])
    await page.reload()
    await button(page, "Roll back").click()
    await expect(dialog).to_contain_text(f"The candidate {seen[-1][:8]} is dropped too.")
    await button(dialog, "Roll back").click()
    await expect(page.get_by_text("Nothing is on its way")).to_be_visible()
    assert "First." in await live_file(server, "raced")


async def test_markup_stays_text_and_long_text_breaks_no_layout(page, server):
    async def stays_text(*selectors):
        for selector in selectors:
            await expect(page.locator(selector).first).to_contain_text(MARKUP)
        assert await page.locator("main img, main script, main b:text-is('bold')").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    hostile = f"{MARKUP} {'W' * 500}"
    links = "[a](javascript:alert(1)) [b](data:text/html,x) ![c](https://pictures.test/c.png)"
    knots = "\n\n".join(each * 3000 for each in ("> ", "- ", "[", "**a", "`", "|-"))
    await deploy(server, MARKUP, "agents/marked.yaml", marked_agent(hostile))
    server.model.will(
        call("echo", {"text": f"{hostile}\u202e"}), f"{hostile}\n\n{links}\n\n{knots}"
    )
    await page.set_viewport_size({"width": 380, "height": 800})
    await enter(page, server, "olga", f"chat?agent={quote(MARKUP)}")
    await say(page, hostile)
    await page.locator(".step summary").click()

    await expect(page.get_by_role("link", name="Trace")).to_be_visible()
    await stays_text(".said", ".speaker", ".reply", ".step .pairs", ".step .region > .verbatim")
    await expect(page.locator(".step .pairs")).to_contain_text("\\u{202e}")
    assert await page.locator(".reply a").evaluate_all("all => all.map(a => a.href)") == [
        "https://pictures.test/c.png"
    ]
    await page.get_by_role("link", name="Trace").click()
    await page.locator(".span summary").first.click()
    await stays_text(".span summary", ".span .pairs")
    await page.get_by_role("link", name="Transcript").click()
    await stays_text(".said", ".reply")
    await go(page, f"agents/{quote(MARKUP, safe='')}", MARKUP)
    await stays_text("h1", "ins")
    for place, title in (("agents", "Agents"), ("sessions", "Sessions"), ("usage", "Usage")):
        await go(page, place, title)
        await stays_text("table")
    await go(page, "sessions?q=onerror", "Sessions")
    await stays_text(".card")


async def test_an_operator_finds_and_inspects_another_users_session(page, server):
    token = (await make_key(server, "Żaneta")).token
    session, asking = "a/b ?#%", {"authorization": f"Bearer {token}"}
    for query in ("Hello", "Do you sell samovars?"):
        body = {"query": query, "sessionId": session, "agentId": "unpriced"}
        await page.request.post(f"{server.url}/v1/weave", data=body, headers=asking)
    await enter(page, server, "olga", "sessions")
    await page.get_by_label("User").fill("Żaneta")
    await page.get_by_role("searchbox").fill("samovars")
    await page.keyboard.press("Enter")
    await page.locator(".hit mark").click()

    await expect(page.locator("h1")).to_have_text(session)
    await expect(page.locator("[data-scroll-to]")).to_contain_text(
        re.compile("samovars.*price unknown")
    )
    await page.get_by_role("navigation").get_by_role("link", name="Trace").click()
    await expect(page.locator(".span summary")).to_contain_text(
        ["invoke_agent unpriced", "chat own"]
    )
    await page.get_by_role("link", name="Context").click()
    await expect(page.locator(".column")).to_have_count(2)
    await page.locator(".plot").press("Home")
    await expect(page.locator(".legend")).to_contain_text("For message 2")
    await go(page, "usage?by=model", "Usage")
    await expect(page.get_by_role("row", name="openai/own").locator("td").last).to_have_text(
        "unknown"
    )


async def test_a_runs_graph_follows_it_through_a_gate(page, server):
    server.model.will("A draft.")
    wanted = runs_pb2.StartRunRequest(workflow="gated", variables={"input": "Write"})
    await server.clients["pat"].runs.StartRun(wanted)
    await enter(page, server, "pat", "runs")
    await page.get_by_role("link", name="gated").click()
    await expect(page.locator(".node")).to_contain_text(
        ["Input", "completed", "waiting", "to come"]
    )
    await page.locator(".node").nth(1).click()
    await expect(page.locator(".prose")).to_have_text("A draft.")

    await button(page, "Approve").click()

    await expect(page.locator(".node")).to_contain_text(
        ["Input", "default", "approved", "support", "completed"]
    )


async def test_signing_in_and_out_and_a_revoked_token(page, server):
    async def sign_in(token):
        await page.get_by_label("Token").fill(token)
        await page.keyboard.press("Enter")

    page.expected, made, urls = ["401"], await make_key(server, "eve"), []
    page.on("request", lambda sent: urls.append(sent.url))
    await page.goto(f"{server.url}/#/usage")
    await sign_in("tdl_wrong")
    await expect(page.get_by_role("alert")).to_contain_text("none of this server's")
    await sign_in(made.token)
    await expect(page.locator("h1")).to_have_text("Usage")
    assert made.token not in str([urls, await page.context.storage_state()])

    await server.clients["olga"].access.RevokeKey(access_pb2.RevokeKeyRequest(id=made.key.id))
    await page.clock.run_for(5000)
    await expect(page.get_by_role("alert")).to_contain_text("is revoked")
    await sign_in(server.tokens["ada"])
    await button(page, "Sign out").click()
    await expect(page.get_by_label("Token")).to_be_focused()
    assert await page.evaluate("sessionStorage.length") == 0


async def test_a_link_on_another_site_opens_the_console(page, server):
    elsewhere = server.url.replace("127.0.0.1", "localhost")
    page.expected = ["401"]
    await page.goto(f"{elsewhere}/health")
    await page.evaluate("url => location.assign(url)", server.url)
    await expect(page.locator("h1")).to_have_text("Sign in to Treadle")


async def test_the_keyboard_is_enough(page, server):
    await enter(page, server, "olga", "agents")
    await page.keyboard.press("Tab")
    await expect(page.get_by_text("Skip to content")).to_be_in_viewport()
    await page.keyboard.press("Enter")
    await expect(page.locator("main")).to_be_focused()

    await page.keyboard.press("Shift+Tab")
    await page.keyboard.press("Shift+Tab")
    for _ in ("light", "dark"):
        await page.keyboard.press("Enter")
    await page.keyboard.press("Shift+Tab")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("heading", name="Usage")).to_be_focused()
    await page.keyboard.press("Tab")
    await page.keyboard.press("ArrowDown")
    await expect(page).to_have_url(re.compile("days=90"))
    await expect(page.locator("main:not([aria-busy]) [name=days]")).to_be_focused()

    await page.get_by_role("navigation").get_by_role("link", name="Chat").press("Enter")
    await expect(page.get_by_label("Message")).to_be_focused()
    await page.reload()
    await expect(page.locator("html")).to_have_css("color-scheme", "dark")


async def test_polling_leaves_the_audit_log_alone_and_notices_a_lost_server(page, server):
    page.expected = ["ERR_INTERNET_DISCONNECTED"]
    await enter(page, server, "olga", "agents")
    for place, title in (
        ("approvals", "Approvals"),
        ("agents/support", "support"),
        ("agents", "Agents"),
    ):
        await go(page, place, title)
        before = await audit(server)
        for _ in range(3):
            async with page.expect_request_finished(lambda sent: "approvals:count" in sent.url):
                await page.clock.run_for(5000)
        assert await audit(server) == before

    await page.context.set_offline(True)
    await go(page, "usage", "This page cannot be shown")
    await expect(page.locator(".away")).to_contain_text("cannot be reached")
    await page.context.set_offline(False)
    await button(page, "Try again").click()
    await expect(page.locator("h1")).to_have_text("Usage")
    await expect(page.locator(".away")).to_be_empty()
