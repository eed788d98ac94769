"""Images, videos and tensors as clients send them, and a web server to fetch them from."""

import base64
import contextlib
import http.server
import io
import threading

import numpy as np
from PIL import Image

from tests.helpers.vision_models import picture


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def image_part(source, **fields):
    url = source if isinstance(source, str) else data_url(source)
    return {"type": "image_url", "image_url": {"url": url}, **fields}


def user(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def photos():
    """Files as cameras and editors save them."""
    turned = Image.Exif()
    turned[Image.ExifTags.Base.Orientation] = 6
    rgba = picture(1)
    rgba.putalpha(picture(2).convert("L"))
    palette = picture(3).quantize(16)
    other_palette = palette.copy()
    other_palette.putpalette(palette.getpalette()[::-1])
    deep = np.random.default_rng(4).integers(0, 400, (28, 40), np.uint16)
    return {
        "turned": saved(picture(0), "JPEG", exif=turned),
        "upright": saved(picture(0), "JPEG"),
        "turned png": saved(picture(5), exif=turned),
        "cmyk": saved(picture(0).convert("CMYK"), "JPEG"),
        "alpha": saved(rgba),
        "grey with alpha": saved(rgba.convert("LA")),
        "grey": saved(picture(0).convert("L"), "JPEG"),
        "16 bits": saved(Image.fromarray(deep)),
        "palette": saved(palette, transparency=3),
        "another palette": saved(other_palette),
        "webp": saved(rgba, "WEBP", exif=turned),
        "mpo": saved(picture(6), "MPO", save_all=True, append_images=[picture(7)], exif=turned),
        "one pixel": saved(picture(0, 1, 1)),
        "three pixels high": saved(picture(0, 5, 3)),
    }


def video_file(path, count=12, size=(32, 16), flat=False):
    """Writes four frames a second, in the container that the suffix names."""
    import cv2

    codec = "VP80" if path.suffix == ".webm" else "mp4v"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*codec), 4, size)
    for seed in range(count):
        writer.write(np.asarray(Image.new("RGB", size) if flat else picture(seed, *size)))
    writer.release()
    return path.read_bytes()


def tensor_text(tensor):
    import torch

    file = io.BytesIO()
    torch.save(tensor, file)
    return base64.b64encode(file.getvalue()).decode()


@contextlib.contextmanager
def web_server(pages):
    """Gives its port, and the paths asked for. A page is bytes, or where it redirects to."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            page = pages.get(self.path)
            self.send_response({bytes: 200, str: 302}.get(type(page), 503))
            if isinstance(page, str):
                self.send_header("Location", page)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(page if isinstance(page, bytes) else b"")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_port, asked
        finally:
            server.shutdown()
