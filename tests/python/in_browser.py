"""Uses a server's dashboard in Chromium, by keyboard alone, and saves screenshots."""

import base64
import json
import pathlib
import subprocess
import sys
import time
import urllib.request

URL, ADMIN, VIEWER, MARKUP, PICTURES, OPERATOR = sys.argv[1:]
TAB, ENTER, ESCAPE = "\ue004", "\ue007", "\ue00c"


def send(path, body=None):
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(f"http://127.0.0.1:9515{path}", data) as reply:
        return json.load(reply)["value"]


def until(what, done):
    deadline = time.monotonic() + 120
    while not done():
        assert time.monotonic() < deadline, what()
        time.sleep(0.1)


def evaluate(expression):
    return send(f"{session}/execute/sync", {"script": f"return {expression}", "args": []})


def text():
    return evaluate("document.body.innerText")


def sees(*wanted):
    until(
        lambda: f"{wanted} are not all in:\n{text()}", lambda: all(one in text() for one in wanted)
    )
    assert evaluate("document.querySelectorAll('img').length") == 1


def press(keys):
    strokes = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
    send(f"{session}/actions", {"actions": [{"type": "key", "id": "keyboard", "actions": strokes}]})


def focused():
    return evaluate("document.activeElement.textContent")


def choose(label):
    for _ in range(40):
        press(TAB)
        if focused() == label:
            return press(ENTER)
    raise AssertionError(f"the Tab key does not reach {label!r} in:\n{text()}")


def save(name):
    backgrounds = set()
    for scheme in ("light", "dark"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        send(
            f"{session}/goog/cdp/execute",
            {"cmd": "Emulation.setEmulatedMedia", "params": {"features": features}},
        )
        backgrounds.add(evaluate("getComputedStyle(document.body).backgroundColor"))
        pathlib.Path(PICTURES, f"{name}-{scheme}.png").write_bytes(
            base64.b64decode(send(f"{session}/screenshot"))
        )
    assert len(backgrounds) == 2


pathlib.Path(PICTURES).mkdir(exist_ok=True)
driver = subprocess.Popen(["chromedriver", "--port=9515"], stdout=subprocess.PIPE, text=True)
next(line for line in driver.stdout if "successfully" in line)
options = {"args": ["--headless", "--no-sandbox", "--window-size=1200,940"]}
wishes = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "SEVERE"}}
session = "/session/" + send("/session", {"capabilities": {"alwaysMatch": wishes}})["sessionId"]
try:
    send(f"{session}/url", {"url": URL})
    sees("Sign in")
    press("wrong" + ENTER)
    until(text, lambda: evaluate("!document.querySelector('#trouble').hidden"))
    press(VIEWER + ENTER)
    sees(f"{MARKUP}, viewer", "notebooks")
    choose("notebooks")
    sees("Set-up logs", "w-1")
    assert "Delete" not in text()
    choose("head")
    until(text, lambda: text().count(MARKUP) == 2)
    choose("Plugins")
    sees("1.1.0, uploaded", "granted", "built in")
    assert text().count(MARKUP) == 2
    save("plugins")

    choose("Sign out")
    press(ADMIN + ENTER)
    sees("1.1.0, uploaded")
    choose("Clusters")
    sees("batch-embed", "13 of 20", "15.2 of 40")
    save("clusters")
    choose("train")
    sees("w-4", "create head")
    save("cluster")
    choose("Delete")
    sees("Delete train?")
    assert focused() == "Cancel"
    press(ESCAPE)
    choose("Stop")
    sees("Stop train?")
    choose("Stop")
    until(
        text, lambda: evaluate("document.querySelector('.title .state').textContent") == "stopped"
    )
    assert focused() == "Stop", "a refresh has taken the focus"
    choose("Clusters")
    sees("batch-embed")
    choose("notebooks")
    sees("Set-up logs")
    choose("Delete")
    sees("Delete notebooks?")
    choose("Delete")
    sees("absent")

    # Both tenants have a cluster of this name.
    evaluate("location.hash = '#/sales/clusters/train'")
    sees("This link is for the tenant sales")
    assert "Delete" not in text()
    choose("Sign out")
    press(OPERATOR + ENTER)
    sees("w-2", "Delete")
    evaluate("document.querySelector('select').focus()")
    press("r")
    sees("batch-embed")
    send(f"{session}/back", {})
    sees("w-2", "Delete")
    assert evaluate("document.querySelector('select').value") == "sales"
    choose("Delete")
    sees("Delete train?", "the tenant sales")
    choose("Delete")
    sees("absent")

    sources = evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert sources and all(source.startswith(URL) for source in sources)
    faults = [
        entry
        for entry in send(f"{session}/se/log", {"type": "browser"})
        if entry["source"] != "network"
    ]
    assert not faults, faults
finally:
    urllib.request.urlopen(
        urllib.request.Request(f"http://127.0.0.1:9515{session}", method="DELETE")
    )
    driver.terminate()
