"""Images in the formats, and at the places, where people have them."""

import http.server
import json
import threading
from pathlib import Path

import numpy as np
import pytest
import transformers
from datasets import Array2D, Dataset, Features

from procfeatures import ProcFeaturesError, map_with_processor

FILES = Path(__file__).parent / "files"


@pytest.fixture
def photo(make_image):
    return make_image(40, 56)


@pytest.fixture
def plain():
    return transformers.ViTImageProcessor(do_resize=False, do_normalize=False)


@pytest.mark.parametrize("name", ["ramp-12bit.tif", "ramp-16bit.pgm", "ramp.heic"])
def test_a_ramp_runs_from_black_to_white(plain, name):
    pixels = map_with_processor(Dataset.from_dict({"image": [str(FILES / name)]}), plain)[0]["pixel_values"]
    assert (pixels.min(), pixels.mean(), pixels.max()) == pytest.approx((0, 0.5, 1), abs=0.03)


@pytest.mark.newest
def test_a_processor_of_one_channel_gets_scaled_pixels_too():
    grey = transformers.ViTImageProcessor(do_resize=False, image_mean=[0], image_std=[1])
    pixels = map_with_processor(Dataset.from_dict({"image": [str(FILES / "ramp-12bit.tif")]}), grey)[0]["pixel_values"]
    assert (len(pixels), pixels.mean()) == pytest.approx((1, 0.5), abs=0.03)


@pytest.mark.parametrize("values", [range(256), [0, 255] * 128])
def test_scaling_that_wipes_out_an_image_is_an_error(plain, values):
    array = np.array(values, np.uint16).reshape(16, 16)
    source = Dataset.from_dict({"image": [array]}, Features(image=Array2D((16, 16), "uint16")))
    with pytest.raises(ProcFeaturesError, match="none above 255, so the image would be black"):
        map_with_processor(source, plain)


@pytest.mark.parametrize(
    ("content", "name"),
    [(b"%PDF-1.7", "a PDF"), (b"\xff\x0a123", "JPEG XL"), (b"<?xml?><svg/>", "SVG"), (b"<html>404", "a web page")],
)
def test_a_format_that_is_not_read_is_named(plain, content, name):
    with pytest.raises(ProcFeaturesError, match=f"expected an image, found .*{name}"):
        map_with_processor(Dataset.from_dict({"image": [content]}), plain)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if "busy" in self.path or "dropped" in self.path:
            return self.send_error(503) if "busy" in self.path else None
        is_refused = "private" in self.path and self.headers.get("Authorization") != "Bearer sesame"
        self.send_response(401 if is_refused else 200)
        body = b"" if is_refused else self.server.content
        if "unmeasured" not in self.path:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(Handler):
    """As much of the Hub as it takes to read a.png from a repository. Each of them is private."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = self.server.content
        file = {"type": "file", "path": "a.png", "size": len(body), "oid": "0" * 40}
        if self.path.startswith("/api/"):
            is_listing = "/tree/" in self.path or "/paths-info/" in self.path
            body = json.dumps([file] if is_listing else {"id": "us/photos", "sha": "0" * 40}).encode()
        self.send_response(200 if self.headers.get("Authorization") == "Bearer sesame" else 401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET


@pytest.fixture
def server(request, encoded, photo):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), getattr(request, "param", Handler)) as running:
        running.content = encoded(photo)
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.mark.parametrize("name", ["a.png", "unmeasured.png"])
def test_urls(plain, server, name, assert_rows, photo):
    processed = map_with_processor(Dataset.from_dict({"image": [f"{server}/{name}"]}), plain)
    assert_rows(processed, [plain(photo, return_tensors="pt")])


@pytest.mark.parametrize("name", ["busy.png", "dropped.png"])
def test_a_server_that_fails_for_now_makes_no_bad_row(plain, server, name, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    with pytest.raises(ProcFeaturesError, match=r"Row 1: .* in 4 tries"):
        map_with_processor(
            Dataset.from_dict({"image": [f"{server}/a.png", f"{server}/{name}"]}), plain, on_error="skip"
        )


def test_storage_options_reach_the_server(plain, server, assert_rows, photo):
    source = Dataset.from_dict({"image": [f"{server}/private.png"]})
    with pytest.raises(ProcFeaturesError, match="Row 0, column 'image'"):
        map_with_processor(source, plain)
    options = {"http": {"headers": {"Authorization": "Bearer sesame"}}}
    assert_rows(map_with_processor(source, plain, storage_options=options), [plain(photo, return_tensors="pt")])


@pytest.mark.slow
@pytest.mark.parametrize("server", [Hub], indirect=True)
@pytest.mark.parametrize("form", ["hf://datasets/{}@main/a.png", "{server}/datasets/{}/resolve/main/a.png"])
def test_a_streams_token_goes_to_its_own_repository_alone(plain, server, form, monkeypatch, assert_rows, photo):
    monkeypatch.setattr("datasets.config.HF_ENDPOINT", server)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def processed(repository):
        stream = Dataset.from_dict({"image": [form.format(repository, server=server)]}).to_iterable_dataset()
        stream._token_per_repo_id = {"us/photos": "sesame"}  # as load_dataset(token=) leaves it
        return map_with_processor(stream, plain)

    assert_rows(processed("us/photos"), [plain(photo, return_tensors="pt")])
    with pytest.raises(ProcFeaturesError, match=r"Row 0, column 'image'.*cannot read"):
        processed("them/photos")
