"""The playground in headless Chromium, against the Qwen2-VL twin."""

import asyncio
import base64
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.adapters import adapted
from tests.support.documents import file_part, pdf_file, text_page, tiff_of
from tests.support.pictures import data_uri, encoded, picture
from tests.support.servers import serving

CHROMIUM = shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")]

CHAT = "/v1/chat/completions"
INSECURE_HOST = "playground.test"  # loopback too, but the browser trusts it no more than a host on a LAN
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
NO_VALUE = "\N{EN DASH}"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script><b>&amp;</b><doctag><text>'
PDF = pdf_file([text_page(f"Page {number}", (200, 200)) for number in (1, 2, 3)])
AWKWARD = "it's \"so\" $HOME `echo a` $(echo b) !! \\n \\\nEND_OF_BODY\n'''\ttrue null é 😀 \x7f\x85\u2028 $&"
KEY_IN = {"curl": '-H "Authorization: Bearer $TRIFOCAL_API_KEY"', "Python": 'api_key=os.environ["TRIFOCAL_API_KEY"]'}

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
async def browser():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@asynccontextmanager
async def watched_tab(browser, server):
    """With a list of what the page throws, how it breaks its own policy, and what it asks of another origin."""
    async with await browser.new_context() as context:
        page, faults = await context.new_page(), []
        origins = (f"{server.url}/", f"{insecure(server)}/", "data:")
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(origins) or faults.append(request.url))
        page.on("filechooser", lambda _: None)  # Playwright starts to intercept only some time after the first listener
        yield page, faults


@pytest.fixture(scope="module")
async def tab(browser, server):
    """Shared, since a new one starts a process."""
    async with watched_tab(browser, server) as watched:
        yield watched


@pytest.fixture
async def page(tab, server):
    page, faults = tab
    faults.clear()
    await page.set_viewport_size({"width": 1280, "height": 800})
    await page.goto(f"{server.url}/ui")
    await fill(page, temperature=0, max_tokens=12)
    yield page
    await page.unroute_all(behavior="ignoreErrors")
    assert faults == []


@pytest.fixture
async def blank_page(browser, server):
    """For a test that stops the clock, which cannot be undone."""
    async with watched_tab(browser, server) as (page, faults):
        yield page
    assert faults == []


def insecure(server):
    return server.url.replace("127.0.0.1", INSECURE_HOST)


def png(image, name="picture.png"):
    return {"name": name, "mimeType": "image/png", "buffer": image if isinstance(image, bytes) else encoded(image)}


def user(text, *images):
    parts = [{"type": "image_url", "image_url": {"url": data_uri(image)}} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def answers(server, *messages, **settings):
    reply = server.http.post(CHAT, json={"messages": messages, "temperature": 0, "max_tokens": 12} | settings)
    return [choice["message"]["content"] for choice in reply.json()["choices"]]


def events(*chunks):
    return "".join(f"data: {chunk if isinstance(chunk, str) else json.dumps(chunk)}\n\n" for chunk in chunks)


def piece(text):
    return {"choices": [{"index": 0, "delta": {"content": text}}]}


async def fill(page, **settings):
    for name, value in settings.items():
        await page.locator(f"#settings [name={name}]:enabled").fill(str(value))


async def submit(page, text):
    """Returns the body that the page sent."""
    await page.get_by_label("Message").fill(text)
    async with page.expect_request(f"**{CHAT}") as sent:
        await page.get_by_role("button", name="Send").click()
    return (await sent.value).post_data_json


async def shown(page):
    """The last turn's answers, once it has ended."""
    turn = page.locator(".turn").last
    await expect(turn).to_have_attribute("aria-busy", "false")
    return await turn.locator(".choice .text").all_text_contents()


async def ask(page, text):
    return await submit(page, text), await shown(page)


async def give(page, kind, name, media_type, data):
    script = """([kind, name, type, base64]) => {
        const data = new DataTransfer();
        data.items.add(new File([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))], name, {type}));
        const options = {clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true};
        return document.body.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
    }"""
    assert not await page.evaluate(script, [kind, name, media_type, base64.b64encode(data).decode()])


async def hold_stream(page):
    """Puts a stream in the server's place, to which the test writes with `feed(bytes)`."""
    await page.evaluate("""() => {
        const real = fetch;
        window.fetch = async (url, options) => {
            if (options.method !== "POST") return real(url, options);
            window.fetch = real;
            window.signal = options.signal;
            return new Response(new ReadableStream({start(stream) {
                window.feed = (bytes) => stream.enqueue(new Uint8Array(bytes));
                signal.onabort = () => stream.error(signal.reason);
            }}));
        };
    }""")
    await page.get_by_label("Message").fill("Go on.")
    await page.get_by_label("Message").press("Enter")
    await expect(page.locator(".waiting")).to_be_visible()
    return lambda data: page.evaluate("bytes => feed(bytes)", list(data))


async def test_adapters_are_offered_only_by_a_server_that_has_some(page, browser, qwen):
    await expect(page.locator("#health")).to_have_text("Live")
    await expect(page.locator("[name=model]")).to_be_hidden()
    with serving(qwen, *adapted(qwen).flag, forked=True) as server:
        async with watched_tab(browser, server) as (page, faults):
            await page.goto(f"{server.url}/ui")
            await fill(page, temperature=0, max_tokens=12)
            await expect(page.locator("[name=model] option")).to_have_text([str(qwen), "text", "both", "tower"])
            await page.locator("[name=model]").select_option("both")
            sent, texts = await ask(page, "Hi")
            assert texts == answers(server, user("Hi"), model="both") != answers(server, user("Hi"))
            program = await page.evaluate("async body => (await import('./ui/snippets.js')).asPython(body)", sent)
    assert program.count("model") == program.count('model="both"') == 1
    assert faults == []


def test_only_the_pages_own_files_are_served(server):
    page = server.http.get("/ui/", follow_redirects=True)
    assert page.url.path == "/ui" and "default-src 'none'" in page.headers["content-security-policy"]
    assert server.http.get("/ui/main.js").headers["content-type"].startswith("text/javascript")
    assert {server.http.get(f"/ui/{name}").status_code for name in ["__init__.py", "..%2Fapp.py", "no.js"]} == {404}


async def test_a_chat_about_an_uploaded_image(page, server):
    async with page.expect_file_chooser() as chooser:
        await page.get_by_role("button", name="Add images").click()
    await (await chooser.value).set_files(png(image := picture(6101)))
    sent, (first,) = await ask(page, "What is it?")
    assert sent["stream"] and [first] == answers(server, question := user("What is it?", image))
    stages = await page.get_by_role("table", name="Stages").get_by_role("rowheader").all_text_contents()
    assert {"validation", "image decoding", "queue", "prefill", "vision encoding", "decode"} <= set(stages)
    await expect(page.locator(".summary")).to_contain_text("12 generated")

    sent, second = await ask(page, "Why?")
    assert sent["messages"] == [question, {"role": "assistant", "content": first}, user("Why?")]
    assert second == answers(server, *sent["messages"])

    await page.get_by_role("button", name="New chat").click()
    sent, _ = await ask(page, "Hello")
    assert sent["messages"] == [user("Hello")] and await page.locator(".turn").count() == 1


async def test_images_are_pasted_dropped_and_removed(page):
    for seed, kind in enumerate(["paste", "drop", "drop"]):
        await give(page, kind, f"{seed}.png", "image/png", encoded(picture(seed)))
    await give(page, "drop", "notes.txt", "text/plain", b"words")
    await expect(page.locator("#status")).to_have_text("notes.txt is neither an image nor a PDF.")
    await page.get_by_role("button", name="Remove 1.png").click()
    sent, _ = await ask(page, "Compare them.")
    assert sent["messages"] == [user("Compare them.", picture(0), picture(2))]


async def test_a_chat_about_some_pages_of_a_pdf(page, server):
    async with page.expect_file_chooser() as chooser:
        await page.get_by_role("button", name="Add images or PDFs").click()
    await (await chooser.value).set_files({"name": "a.pdf", "mimeType": "application/pdf", "buffer": PDF})
    await expect(page.locator("#attachments .document")).to_contain_text(f"PDF · {-(-len(PDF) // 1000)} kB")
    await page.get_by_label("Pages of a.pdf").fill("4")
    await ask(page, "Read it.")
    await expect(page.get_by_role("alert")).to_contain_text("it has 3 pages")
    await expect(page.get_by_label("Pages of a.pdf")).to_have_value("4")

    await page.get_by_label("Pages of a.pdf").fill("2")
    sent, texts = await ask(page, "Read it.")
    question = {"role": "user", "content": [file_part(PDF, pages="2"), {"type": "text", "text": "Read it."}]}
    assert sent["messages"] == [question] and texts == answers(server, question)
    await expect(page.locator(".question .document span:last-child")).to_have_text(["Pages 4", "Pages 2"])


async def test_documents_are_pasted_and_dropped_whatever_their_type_says(page):
    await give(page, "paste", MARKUP, "application/octet-stream", PDF)
    await page.get_by_label("Pages of <img").fill("3")
    await give(page, "drop", "scan.tif", "image/tiff", tiff_of([picture(1), picture(2)]))
    await expect(page.locator("#attachments strong")).to_have_text([MARKUP, "scan.tif"])
    sent, texts = await ask(page, "Compare them.")
    files = [part["file"] for part in sent["messages"][0]["content"][:2]]
    assert [(file["filename"], file.get("pages")) for file in files] == [(MARKUP, "3"), ("scan.tif", None)]
    assert len(texts) == 1 and await page.locator("main script, main b, main [onerror]").count() == 0


async def test_sampling_settings_reach_the_server(page, server):
    settings = {"temperature": 1.5, "top_p": 0.9, "top_k": 40, "seed": 7, "n": 2, "max_tokens": 9}
    await fill(page, system="Be brief.", **settings)
    sent, texts = await ask(page, "Tell a story.")
    assert sent.items() >= settings.items() and len(set(texts)) == 2
    assert texts == answers(server, {"role": "system", "content": "Be brief."}, user("Tell a story."), **settings)


async def test_a_schema_shapes_the_answer_once_it_is_json(page):
    await fill(page, schema='{"enum": [')
    await page.get_by_label("Message").fill("Choose.")
    await page.get_by_role("button", name="Send").click()
    await expect(page.get_by_label("JSON schema")).to_be_focused()
    assert await page.locator(".turn").count() == 0

    await fill(page, schema=json.dumps(schema := {"enum": ["red", "blue"]}))
    sent, (text,) = await ask(page, "Choose.")
    assert sent["response_format"]["json_schema"]["schema"] == schema and json.loads(text) in schema["enum"]
    await expect(page.locator(".nested th")).to_have_text(["grammar compiling"])


async def test_beams_stand_side_by_side_and_the_chat_goes_on_from_the_chosen_one(page, server):
    await page.get_by_label("Beam search").check()
    await fill(page, length_penalty=0.5)
    sent, texts = await ask(page, "Tell a story.")
    assert (sent["use_beam_search"], sent["n"], sent["length_penalty"]) == (True, 3, 0.5) and "temperature" not in sent
    beams = server.http.post(CHAT, json=sent | {"stream": False}).json()["choices"]
    assert texts == [beam["message"]["content"] for beam in beams]
    logprobs = [[token["logprob"] for token in beam["logprobs"]["content"]] for beam in beams]
    scores = [float(text.removeprefix("score ")) for text in await page.locator(".score").all_text_contents()]
    assert scores == pytest.approx([sum(each) / len(each) ** 0.5 for each in logprobs], abs=1e-3)
    assert scores == sorted(scores, reverse=True)
    boxes = [await card.bounding_box() for card in await page.locator(".choice").all()]
    assert len({box["y"] for box in boxes}) == 1 and len({box["x"] for box in boxes}) == 3

    await page.get_by_label("Beam 2").check()
    sent, _ = await ask(page, "Go on.")
    assert sent["messages"][1]["content"] == texts[1] != texts[0]


async def test_text_shows_as_it_comes_and_stop_keeps_it(page):
    feed = await hold_stream(page)
    second = events(json.dumps(piece(" café"), ensure_ascii=False)).encode()
    cut = second.index("é".encode()) + 1
    await feed(b":\n\n" + events(piece("One")).encode() + second[:cut])
    await expect(page.locator(".choice .text")).to_have_text("One")
    await feed(second[cut:])
    await expect(page.locator(".choice .text")).to_have_text("One café")

    await page.get_by_role("button", name="Stop").click()
    await expect(page.locator(".summary")).to_have_text("Stopped")
    assert await page.evaluate("signal.aborted")
    sent, _ = await ask(page, "And?")
    assert sent["messages"][1] == {"role": "assistant", "content": "One café"}


async def test_an_error_is_shown_and_the_message_can_be_mended(page, server):
    await page.locator("#files").set_input_files(png(b"not a picture"))
    sent, texts = await ask(page, "What is it?")
    assert texts == []
    await expect(page.get_by_role("alert")).to_have_text(server.http.post(CHAT, json=sent).json()["error"]["message"])
    await expect(page.get_by_label("Message")).to_have_value("What is it?")
    await page.get_by_role("button", name="Remove picture.png").click()
    sent, texts = await ask(page, "What is it?")
    assert sent["messages"] == [user("What is it?")] and texts == answers(server, user("What is it?"))


async def test_a_failure_on_the_way_is_an_error_too(page):
    failures = {
        "The connection closed before the answer ended.": lambda route: route.fulfill(body=events(piece("Half"))),
        "The server answered 502 Bad Gateway": lambda route: route.fulfill(status=502, body="<h1>Oh</h1>"),
        "The server cannot be reached.": lambda route: route.abort(),
    }
    for fail in failures.values():
        await page.route(f"**{CHAT}", fail, times=1)
        sent, _ = await ask(page, "Hello")
        assert sent["messages"] == [user("Hello")]
    await expect(page.get_by_role("alert")).to_have_text(list(failures))


async def test_markup_stays_text(page):
    body = events(piece(MARKUP), {"error": {"message": MARKUP}}, "[DONE]")
    await page.route(f"**{CHAT}", lambda route: route.fulfill(body=body))
    await page.locator("#files").set_input_files(png(picture(0), name=MARKUP))
    await ask(page, MARKUP)
    assert await page.locator(".turn .text, .turn .error").all_text_contents() == [MARKUP] * 3
    assert await page.locator("main script, main b, main [onerror], main doctag").count() == 0
    assert await page.title() == "Trifocal playground"


async def test_the_waterfall_draws_stages_to_scale(page):
    spans = [("validation", 0, 1), ("image decoding", 0, 0.5), ("image decoding", 0.625, 0.875), ("decode", 1, 4)]
    stages = [{"name": name, "start": start, "end": end} for name, start, end in spans]
    last = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 1}, "stages": stages}
    await page.route(f"**{CHAT}", lambda route: route.fulfill(body=events(piece("Yes"), last, "[DONE]")))
    await ask(page, "Hello")
    await expect(page.locator(".waterfall td:last-child")).to_have_text(["1.00 s", "750 ms", "3.00 s"])
    track = await page.locator(".track").first.bounding_box()
    for bar, (_, start, end) in zip(await page.locator(".bar").all(), spans, strict=True):
        box, scale = await bar.bounding_box(), track["width"] / 4
        assert (box["x"] - track["x"], box["width"]) == pytest.approx((start * scale, (end - start) * scale), abs=1)


@pytest.mark.parametrize(
    "secure", [True, False], ids=["a photo, a PDF and a key on localhost", "beams on an insecure origin"]
)
async def test_copied_requests_run_and_give_the_same_answer(page, server, secure):
    await page.context.grant_permissions(["clipboard-read", "clipboard-write"], origin=server.url)
    reader = page if secure else await page.context.new_page()  # only a secure page may read the clipboard
    if secure:
        await page.locator("#files").set_input_files(png(encoded(picture(0)) + bytes(1 << 20)))  # a photo's size
        await give(page, "drop", AWKWARD, "application/pdf", PDF)
        await page.get_by_label("Pages of").fill("2")
        await fill(page, temperature=1, top_k=50, seed=3, key="typed-key")
    else:
        await reader.goto(f"{server.url}/info")
        await page.bring_to_front()
        await page.goto(f"{insecure(server)}/ui")
        await page.get_by_label("Beam search").check()
        await fill(page, max_tokens=12)
    assert await page.evaluate("isSecureContext") == secure
    async with page.expect_request(f"**{CHAT}") as request:
        sent, texts = await ask(page, AWKWARD)
    assert (await request.value).headers.get("authorization") == ("Bearer typed-key" if secure else None)
    assert sent["messages"][0]["content"][-1]["text"] == AWKWARD and all(texts)

    async def run_copied(language, *interpreter):
        await page.get_by_role("button", name=f"Copy as {language}").click()
        await expect(page.locator("#status")).to_have_text(f"Copied as {language}.")
        script = (await reader.evaluate("navigator.clipboard.readText()")).replace(insecure(server), server.url)
        assert "typed-key" not in script and (KEY_IN[language] in script) == secure
        environment = os.environ | {"TRIFOCAL_API_KEY": "any"}
        done = await asyncio.to_thread(
            subprocess.run, interpreter, input=script.encode(), capture_output=True, env=environment
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    reply = json.loads(await run_copied("curl", "sh"))
    assert [choice["message"]["content"] for choice in reply["choices"]] == texts
    await expect(page.locator(".summary")).to_contain_text(f"{reply['usage']['prompt_tokens']} prompt tokens")
    assert await run_copied("Python", sys.executable, "-X", "utf8") == "\n\n".join(texts) + "\n"
    if not secure:
        await reader.close()


async def test_the_charts_read_the_servers_metrics(page, server):
    await expect(page.locator("#model")).to_have_text(server.http.get("/info").json()["model_id"])
    await expect(page.locator(".chart .value")).to_have_text([re.compile(r"^[\d.]+%?$")] * 4)


async def test_polling_waits_for_the_model_and_rests_while_the_tab_is_hidden(blank_page, server):
    page, polls = blank_page, []

    async def metrics(route):
        polls.append(route)
        series = {
            "tgi_batch_current_size": 3,
            "tgi_queue_size": 2,
            "trifocal_kv_cache_used_pages": 10,
            "trifocal_kv_cache_pages": 40,
            "trifocal_generated_tokens_total": 1e16 + 50 * len(polls),
        }
        body = "".join(f"# TYPE {name} gauge\n{name} {float(value)}\n" for name, value in series.items())
        await route.fulfill(status=503 if len(polls) == 1 else 200, body=body)

    await page.route("**/metrics", metrics)
    await page.clock.install(time=0)
    await page.clock.pause_at(1000)
    await page.goto(f"{server.url}/ui")
    await expect(page.locator("#health")).to_have_text("Loading")
    for rate in NO_VALUE, "50":
        await page.clock.run_for(1000)
        await expect(page.locator(".chart .value")).to_have_text([rate, "3", "2", "25%"])

    await page.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")
    await page.clock.run_for(10_000)
    await page.evaluate("delete document.hidden")
    await page.clock.run_for(1000)
    await expect(page.locator(".chart .value")).to_have_text([NO_VALUE, "3", "2", "25%"])
    assert len(polls) == 4


async def test_the_keyboard_is_enough(page):
    async def tab_to(target, key="Tab"):
        for _ in range(20):
            await page.keyboard.press(key)
            if await target.evaluate("node => node === document.activeElement"):
                return
        pytest.fail(f"{key} never reaches {target}")

    await page.reload()
    await expect(message := page.get_by_label("Message")).to_be_focused()
    await tab_to(page.get_by_role("radio", name="Sampling"), "Shift+Tab")
    await page.keyboard.press("ArrowRight")
    await tab_to(page.get_by_label("Max tokens"))
    await page.keyboard.type("6")
    await tab_to(page.get_by_role("button", name="Add images"))
    async with page.expect_file_chooser() as chooser:
        await page.keyboard.press("Enter")
    await (await chooser.value).set_files(png(picture(0)))
    await tab_to(message, "Shift+Tab")
    async with page.expect_request(f"**{CHAT}") as sent:
        for key in "a", "Shift+Enter", "b", "Enter":
            await page.keyboard.press(key)
    sent = (await sent.value).post_data_json
    assert (sent["messages"], sent["max_tokens"], len(await shown(page))) == ([user("a\nb", picture(0))], 6, 3)
    await tab_to(page.get_by_role("button", name="Copy as curl"), "Shift+Tab")
    await page.keyboard.press("Space")
    await expect(page.locator("#status")).to_have_text("Copied as curl.")

    await hold_stream(page)
    await page.keyboard.press("Escape")
    await expect(page.locator(".summary").last).to_have_text("Stopped")
    await expect(message).to_be_focused()


async def test_nothing_overflows_a_phone(page):
    await page.set_viewport_size({"width": 320, "height": 640})
    await page.get_by_label("Beam search").check()
    await page.locator("#files").set_input_files([png(picture(0, 900, 60)), png(picture(1))])
    _, texts = await ask(page, "unbroken" * 30)
    assert len(texts) == 3
    for selector in "html", "#conversation", "#settings", "aside":
        assert await page.locator(selector).evaluate("node => node.scrollWidth - node.clientWidth") == 0, selector
    await expect(page.get_by_role("button", name="Copy as Python")).to_be_in_viewport()


async def test_it_works_behind_a_path_prefix(page, server):
    async def proxy(route):
        path = route.request.url.removeprefix(server.url)
        if path.startswith("/a/b/"):
            await route.continue_(url=server.url + path.removeprefix("/a/b"))
        else:
            strays.append(path)
            await route.abort()

    strays = []
    await page.goto("about:blank")
    await page.route("**", proxy)
    await page.goto(f"{server.url}/a/b/ui")
    await fill(page, temperature=0, max_tokens=12)
    _, texts = await ask(page, "Hello")
    await expect(page.locator("#health")).to_have_text("Live")
    assert texts == answers(server, user("Hello")) and strays == []


async def test_a_thought_shows_until_the_answer_begins_and_is_not_sent_back(page):
    feed = await hold_stream(page)
    thought = page.locator(".thought p")
    await feed(events({"choices": [{"index": 0, "delta": {"reasoning": MARKUP}}]}).encode())
    await expect(thought).to_be_visible()
    await expect(thought).to_have_text(MARKUP)
    await feed(events(piece("Yes."), "[DONE]").encode())
    assert await shown(page) == ["Yes."]
    await expect(thought).to_be_hidden()
    await page.locator(".thought summary").click()
    await expect(thought).to_be_visible()

    await page.get_by_label("Thinking").select_option("off")
    body, _ = await ask(page, "Why?")
    assert body["reasoning_effort"] == "none" and body["messages"][1] == {"role": "assistant", "content": "Yes."}
    await expect(page.locator(".thought").last).to_be_hidden()
