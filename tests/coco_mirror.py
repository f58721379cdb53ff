"""A small dataset on loopback, with the paths and file formats of COCO's host."""

import hashlib
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image
from skimage import data

from groundsteer.datasets import coco_download

ARCHIVE_PATH = "/annotations/annotations_trainval2017.zip"
CLASS_NAMES = ["cat", "cup", "person", "dog"]
IMAGE_SIZE = 96, 64
# Each of COCO's seven licences gets this many images.
IMAGES_PER_LICENSE = 12


def encode_jpeg(image):
    image.save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def build_files():
    """Return the content of each URL path. An image has one object, of the class at `id % 3`."""
    sources = [
        Image.fromarray(load()).resize(IMAGE_SIZE) for load in (data.chelsea, data.coffee, data.astronaut)
    ]
    size = dict(zip(("width", "height"), IMAGE_SIZE))
    ids = range(7 * IMAGES_PER_LICENSE)
    images = [{"id": id_, "file_name": f"{id_:012}.jpg", "license": 1 + id_ % 7, **size} for id_ in ids]
    instances = {
        "images": images,
        "annotations": [
            {"image_id": id_, "category_id": id_ % 3, "bbox": [1, 2, 30, 40], "iscrowd": 0} for id_ in ids
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(CLASS_NAMES)],
    }
    captions = {"annotations": [{"image_id": id_, "caption": f"A {CLASS_NAMES[id_ % 3]}."} for id_ in ids]}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        # Several chunks long, so that an interrupted download leaves some of them.
        archive.writestr("annotations/instances_train2017.json", " " * 8 * coco_download.CHUNK_SIZE_BYTES)
        archive.writestr("annotations/instances_val2017.json", json.dumps(instances))
        archive.writestr("annotations/captions_val2017.json", json.dumps(captions))
    return {ARCHIVE_PATH: buffer.getvalue()} | {
        f"/val2017/{image['file_name']}": encode_jpeg(sources[image["id"] % 3].rotate(image["id"]))
        for image in images
    }


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        mirror = self.server
        offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        mirror.requests.append((self.path, offset))
        if self.path not in mirror.files:
            return self.send_error(404)
        offset = offset if mirror.supports_ranges else 0
        body = mirror.files[self.path][offset:]
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if self.path in mirror.interrupted_paths else body)

    def log_message(self, *_):
        pass


class CocoMirror(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MirrorHandler)
        self.url, self.files = f"http://127.0.0.1:{self.server_port}", build_files()
        # (path, offset) of each request.
        self.requests = []
        self.supports_ranges, self.interrupted_paths = True, set()


def run_mirror(monkeypatch, cache_directory):
    """Yield a mirror that this process and its children download from, into an empty cache."""
    with CocoMirror() as mirror:
        archive = mirror.files[ARCHIVE_PATH]
        monkeypatch.setattr(coco_download, "ARCHIVE_SHA256", hashlib.sha256(archive).hexdigest())
        monkeypatch.setattr(coco_download, "ARCHIVE_SIZE_BYTES", len(archive))
        monkeypatch.setattr(coco_download, "RETRY_COUNT", 0)
        monkeypatch.setattr(coco_download, "COCO_URL", f"{mirror.url}/default")
        monkeypatch.setenv("GROUNDSTEER_DATASET_MIRROR", mirror.url)
        monkeypatch.setenv("GROUNDSTEER_CACHE_DIR", str(cache_directory))
        threading.Thread(target=mirror.serve_forever, args=(0.01,), daemon=True).start()
        yield mirror
        mirror.shutdown()
