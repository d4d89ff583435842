"""The server, on real sockets. A stand-in for the predictor lets a test hold up the model."""

import http.client
import io
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2 as httpx
import numpy as np
import pytest
import uvicorn
from PIL import Image
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families
from test_inference import SceneDetector, assert_same

import carjax
from carjax import extras
from carjax.data.photo import Photo
from carjax.server import batching, serving, uploads
from carjax.server.access import Access
from carjax.server.app import create_app


@contextmanager
def started(predictor, token=None, public=False, gallery=None, detect=True, queue_size=64):
    access = Access(token, public)
    app = create_app(predictor, access, gallery, detect, queue_size)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with serving.bind("127.0.0.1", 0, access) as listener:
        listener.listen()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(60)


class StandIn:
    """Answers with a photo's width, or with `cars`, and only while `open` is set."""

    model = SimpleNamespace(verifier=None)

    def __init__(self, cars=None):
        self.cars, self.batches, self.open = cars, [], threading.Event()
        self.open.set()

    def detect(self, photos):
        pass

    def predict(self, photos, detect):
        widths = [Photo.open(photo).size[0] for photo in photos]
        self.batches.append(widths)
        assert self.open.wait(60) and 13 not in widths
        return [{"image": None, "cars": self.cars or [width, detect]} for width in widths]


def encoded(width, height=80, kind="PNG", **options):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def form(**photos):
    return [("file", (name, content)) for name, content in photos.items()]


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if (s.name, s.labels) == (name, labels))


def wait_for_queue(client, photos):
    deadline = time.monotonic() + 60
    while metric(client, "carjax_queued_photos") != photos:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def begin_upload(client, length, start=b""):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    connection.request("POST", "/predict", start, {"Content-Length": str(length)})
    return connection


@pytest.fixture(scope="module")
def model(run):
    model = carjax.load(run)
    model.detector = SceneDetector()
    return model


@pytest.fixture(scope="module")
def gallery(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gallery")
    for n in range(1, 5):
        (folder / f"{n}.png").write_bytes(encoded(100 * n + 1))
    return folder


@pytest.fixture(scope="module")
def server(model, gallery):
    with started(model, gallery=gallery) as client:
        yield client


def test_answers_are_the_predictors_alone_and_in_company(server, model):
    requests = [(encoded(100 + n % 4, 80 + n), n % 3 > 0) for n in range(24)]

    def post(photo, detect):
        return server.post("/predict", content=photo, params={"detect": detect}).json()

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(post, *zip(*requests, strict=True)))
    for answer, request in zip(answers, requests, strict=True):
        assert_same(answer, json.loads(json.dumps(model.predict(*request))))
    assert {len(answer["cars"]) for answer in answers} == {0, 1, 2, 3}


def test_a_form_gives_a_line_a_photo_and_a_bad_one_spares_the_rest(server):
    cut_short = encoded(101, kind="JPEG")[:-2000]
    files = form(a=encoded(102), b=b"words", c=cut_short, é=encoded(100))
    response = server.post("/predict", files=files)
    a, b, c, d = records = list(map(json.loads, response.text.splitlines()))
    assert response.status_code == 200 and [r["image"] for r in records] == list("abcé")
    assert len(a["cars"]) == 2 and d["cars"] == []
    for photo, record, reason in ((b"words", b, "not an image"), (cut_short, c, "a damaged image")):
        alone = server.post("/predict", content=photo)
        assert (alone.status_code, alone.json()["error"]) == (400, record["error"])
        assert reason in record["error"]


def test_verify_and_search_are_the_predictors(server, model, gallery):
    first, second = encoded(101), encoded(202)
    for query in ({}, {"detect": False}):
        verdict = server.post("/verify", files=form(a=first, b=second), params=query).json()
        assert_same(verdict, model.verify(first, second, **query))
    matches = server.post("/search?top=3", content=second).json()
    assert_same(matches, model.search(second, gallery, top=3))
    assert len(matches) == 3


@pytest.mark.parametrize(
    ("url", "request_", "reason"),
    [
        ("/predict", {}, "is empty"),
        ("/predict", {"files": {"photo": encoded(101)}}, "called `file`"),
        (
            "/predict",
            {"headers": {"Content-Type": "multipart/form-data"}},
            "boundary",
        ),
        ("/predict?detect=perhaps", {"content": encoded(101)}, "?detect"),
        ("/predict?detcet=false", {"content": encoded(101)}, "?detcet"),
        ("/verify", {"content": encoded(101)}, "must be 2, not 1"),
        ("/verify", {"files": form(a=encoded(101), b=encoded(100))}, "second photo: no car"),
        ("/verify", {"files": form(a=b"words", b=encoded(101))}, "first photo: not an image"),
        ("/verify?false_accept_rate=7", {"content": encoded(101)}, "false-accept rate"),
        ("/search?top=0", {"content": encoded(101)}, "?top"),
    ],
)
def test_a_mistake_gets_400_and_its_reason(server, url, request_, reason):
    response = server.post(url, **request_)
    assert response.status_code == 400 and reason in response.json()["error"]


def test_a_path_or_url_in_a_request_is_never_followed(server, gallery):
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        for name in (str(gallery / "1.png"), f"http://127.0.0.1:{elsewhere.getsockname()[1]}/"):
            for request in (
                {"content": name},
                {"files": {"file": (None, name)}},
                {"files": {"file": (name, b"")}},
            ):
                assert server.post("/predict", **request).status_code == 400
        assert select.select([elsewhere], [], [], 0)[0] == []


def test_waiting_photos_are_batched_and_a_full_queue_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(batching, "core_count", lambda: 1)
    model = StandIn()
    with started(model, queue_size=7) as client, ThreadPoolExecutor(8) as pool:
        model.open.clear()
        model.batches.clear()
        waiting = {}
        for count, width in enumerate(range(10, 17), 1):
            url = f"/predict?detect={width == 12}"
            # The connection of a request that fails inside the server is not used again.
            request = {"content": encoded(width), "headers": {"Connection": "close"}}
            waiting[width] = pool.submit(client.post, url, **request)
            wait_for_queue(client, count)
        refused = begin_upload(client, 1000).getresponse()  # Before any of its body is sent.
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        assert client.get("/health").status_code == 200
        model.open.set()
        assert waiting.pop(13).result().status_code == 500  # The stand-in raises on this one.
        for width, response in waiting.items():
            assert response.result().json()["cars"] == [width, width == 12]
        assert model.batches[:2] == [[10], [11, 13, 14, 15, 16]]
        wait_for_queue(client, 0)
        counts = [
            metric(client, "carjax_requests_total", route="/predict", status=status)
            for status in ("200", "500", "503")
        ]
        assert counts == [6, 1, 1]


def test_only_so_many_pixels_are_decoded_at_once(monkeypatch):
    monkeypatch.setattr(batching, "PIXELS_AT_ONCE", 100 * 80)
    model = StandIn()
    with started(model) as client, ThreadPoolExecutor(1) as pool:
        model.open.clear()
        model.batches.clear()
        files = form(a=encoded(60), b=encoded(70), c=encoded(20), d=encoded(90))
        response = pool.submit(client.post, "/predict", files=files)
        wait_for_queue(client, 4)
        time.sleep(0.3)
        assert model.batches == [[60]]
        model.open.set()
        assert response.result().status_code == 200
        assert model.batches == [[60], [70, 20], [90]]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count memory differently")
def test_large_photos_leave_no_memory_behind(server):
    Image.new("RGBA", (6000, 4400)).save(file := io.BytesIO(), "PNG", compress_level=1)
    before = metric(server, "process_resident_memory_bytes")
    for _ in range(4):
        assert server.post("/predict?detect=false", content=file.getvalue()).status_code == 200
    time.sleep(0.5)
    assert metric(server, "process_resident_memory_bytes") - before < 400e6  # One takes as much.


def test_large_stalled_and_broken_uploads_end_and_give_back_their_places(monkeypatch):
    with started(StandIn(), queue_size=2) as client:
        too_large = begin_upload(client, 64_000_001).getresponse()
        assert too_large.status == 413 and b"64 MB" in too_large.read()
        # This client sends it all before it reads, and then expects the connection to close.
        hasty = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
        hasty.request("POST", "/predict", bytes(64_000_001), {"Connection": "close"})
        assert hasty.getresponse().status == 413
        broken = begin_upload(client, 1000, b"start")
        wait_for_queue(client, 1)
        broken.close()
        wait_for_queue(client, 0)
        three = form(a=b"a", b=b"b", c=b"c")
        assert "number of files is 2" in client.post("/predict", files=three).json()["error"]
        monkeypatch.setattr(uploads, "MAX_QUEUED_BYTES", 30_000)
        assert client.post("/predict", content=bytes(31_000)).status_code == 503
        assert client.post("/predict", content=encoded(100)).status_code == 200
        monkeypatch.setattr(uploads, "MAX_BODY_BYTES", 10_000)
        assert client.post("/predict", content=iter([bytes(4000)] * 3)).status_code == 413
        monkeypatch.setattr(uploads, "STALLED_SECONDS", 0.1)
        assert begin_upload(client, 1000, b"start").getresponse().status == 408
        wait_for_queue(client, 0)


def test_a_token_guards_everything_but_the_pages_and_health():
    with started(StandIn(), token="s3cret") as client:
        for route in ("/predict", "/verify", "/search", "/preview"):
            assert client.post(route, content=encoded(10)).status_code == 401
        for given, status in ((b"s3cret", 200), (b"s3cre", 401), ("é".encode(), 401)):
            headers = {"Authorization": b"Bearer " + given, "Host": "cars.example"}
            assert client.get("/metrics", headers=headers).status_code == status
        assert [client.get(route).status_code for route in ("/", "/docs", "/health")] == [200] * 3


@pytest.mark.parametrize(("public", "status"), [(False, 403), (True, 200)])
def test_with_no_token_only_local_names_are_answered(public, status):
    with started(StandIn(), public=public) as client:
        hosts = ("localhost:8000", "[::1]:8000", "cars.example")
        statuses = [client.get("/metrics", headers={"Host": host}).status_code for host in hosts]
        assert statuses == [200, 200, status]


def test_what_a_server_lacks_is_named():
    with started(StandIn(), detect=False) as client:
        assert client.post("/predict", content=encoded(10)).json()["cars"] == [10, False]
        for url, advice in (("/predict?detect=true", "--no-detect"), ("/search", "--gallery")):
            assert advice in client.post(url, content=encoded(10)).json()["error"]


def test_the_command_refuses_before_it_loads_a_model(cli, monkeypatch):
    monkeypatch.delenv("CARJAX_TOKEN", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, reason in (
            (["--host", "0.0.0.0"], "needs a token"),
            (["--token", ""], "A token is"),
            (["--token", "a", "--no-token"], "not both"),
            (["--port", taken.getsockname()[1]], "another --host or --port"),
            (["--port", 70000], "65535"),
            (["--gallery", "nowhere"], "not a folder"),
        ):
            status, _, errors = cli("serve", "--run", "nowhere", *options)
            assert status == 1 and reason in errors
    for access in (Access("s3cret"), Access(public=True)):
        access.check_address("0.0.0.0")


def test_a_missing_extra_is_one_message(cli, monkeypatch):
    for module in ("carjax.server", "carjax.cli.serve"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setattr(extras, "find_spec", lambda module: None)
    status, _, errors = cli("serve")
    assert status == 1 and errors.count("\n") == 1 and 'pip install ".[serve]"' in errors


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_the_command_answers_as_predict_does_and_finishes_on_sigterm(run, photos, cli):
    options = ["--run", run.workdir, "--no-detect"]
    command = [sys.executable, "-m", "carjax", "serve", "--port", "0", *options]
    environment = os.environ | {"CARJAX_TOKEN": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            line = next(line for line in process.stderr if "Serving at" in line)
            client = httpx.Client(base_url=re.search(r"http\S+", line)[0], trust_env=False)
            assert client.base_url.host == "127.0.0.1"
            content = photos[0].read_bytes()
            upload = begin_upload(client, len(content), content[:100])
            wait_for_queue(client, 1)
            process.send_signal(signal.SIGTERM)
            with pytest.raises(httpx.TransportError):
                wait_for_queue(client, -1)  # Until it takes no new requests.
            upload.send(content[100:])
            answer = json.load(upload.getresponse())
            assert process.wait(60) == 0 and process.stderr.read() == ""
        finally:
            process.kill()
    printed = json.loads(cli("predict", "--json", *options, photos[0])[1])
    assert_same(answer["cars"], printed["cars"])


@contextmanager
def opened(browser, client, path="", width=1280):
    """Yields a page, and checks that it fits, loads nothing from elsewhere and raises nothing."""
    page, asked, errors = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(f"{client.base_url}/{path}")
    if path != "docs":
        page.wait_for_selector("[aria-current=true]")
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    local = str(client.base_url), "blob:", "data:"
    assert [url for url in asked if not url.startswith(local)] == []
    assert errors == []
    page.close()


def chosen(name, content, kind="image/png"):
    return {"name": name, "mimeType": kind, "buffer": content}


@pytest.mark.parametrize("width", [1280, 375])
def test_the_page_shows_boxes_and_trusted_names(browser, width):
    answers = {
        "make": {"label": "<b>Škoda</b>", "probability": 0.97},
        "model": {"label": "Octavia" * 9, "probability": 0.42},
        "year": {"label": "2004", "range": [2002, 2006]},
        "color": {"label": "red", "probability": 0.9},
        "attributes": {"max_speed": {"value": 201.26}},
    }
    cars = [
        answers | {"box": [50, 100, 150, 250], "level": "make"},
        answers | {"box": [0, 0, 20, 20], "level": None},
    ]
    (exif := Image.Exif())[0x0112] = 6  # Stored on its side, as phones do.
    files = [
        chosen("a.jpg", encoded(400, 200, "JPEG", exif=exif), "image/jpeg"),
        chosen("b.tif", encoded(200, 400, "TIFF"), "image/tiff"),
        chosen("<i>c.png", b"words"),
    ]
    with started(StandIn(cars), "s3cret") as client, opened(browser, client, "", width) as page:
        page.set_input_files("#photos", files[0])
        expect(page.locator(".error")).to_contain_text("token")
        page.fill("#token input", "s3cret")
        page.set_input_files("#photos", files)
        expect(page.locator("article").nth(2)).to_contain_text("<i>c.pngThis file is not an image")
        for article in page.locator("article").all()[:2]:
            known, unknown = article.locator(".car").all_inner_texts()
            assert all(text in known for text in ("<b>Škoda</b>", "97%", "Octavia?", "2006", "201"))
            assert "Unknown car" in unknown and "red" in unknown
            assert not re.search("Škoda|Octavia|2004", unknown)
            photo, box = (article.locator(s).first.bounding_box() for s in ("img", ".box"))
            found = [box["x"] - photo["x"], box["y"] - photo["y"], box["width"], box["height"]]
            in_pixels = np.array(found) * 200 / photo["width"]
            assert in_pixels == pytest.approx([50, 100, 100, 150], abs=1)


def test_the_page_takes_a_drop_and_compares_two_cars(browser, server, model):
    first, second = encoded(103), encoded(201)
    with opened(browser, server, width=375) as page:
        drop = """bytes => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
            document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
        }"""
        page.evaluate(drop, list(first))
        expect(page.locator(".box")).to_have_count(3, timeout=60_000)
        page.click("text=Compare two")
        for slot, photo in zip(page.locator(".pair input").all(), (first, second), strict=True):
            expect(page.locator(".pair")).to_be_visible()
            slot.set_input_files(chosen("car.png", photo))
        verdict = "The same model" if model.verify(first, second)["same"] else "Different models"
        expect(page.locator("#verdict h2")).to_have_text(verdict, timeout=60_000)
        expect(page.locator(".pair img")).to_have_count(2)


def test_the_openapi_page_lists_the_routes(browser, server):
    with opened(browser, server, "docs") as page:
        routes = ["/predict", "/verify", "/search", "/metrics", "/health"]
        expect(page.locator(".opblock-summary-path")).to_have_count(5, timeout=60_000)
        assert set(page.locator(".opblock-summary-path").all_inner_texts()) == set(routes)
