"""Small data files with real images."""

import io
import json
import random

from PIL import Image

from gpro_data.core.records import Picture
from gpro_data.data.images.pixels import pixel_digest


def noise_image(seed, size=(56, 56)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def picture(image):
    content = encoded(image)
    return Picture(pixel_digest(image), lambda: content)


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def digit_rows(folder, count, first=0):
    """Questions whose answers are 1 to 4, each with an image of its own."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(first, first + count):
        noise_image(number).save(folder / "images" / f"{number}.png")
        answer = str(number % 4 + 1)
        rows.append(
            {
                "id": f"q{number}",
                "question": f"How many dots are in picture {'abcdefghij'[number % 10] * (number // 10 + 1)}?",
                "answer": answer,
                "image": f"images/{number}.png",
                "solution": f"I count them, and the answer is {answer}.",
                "facts": [{"question": "How many rows are there?", "answer": str(number // 4 % 4 + 1)}],
            }
        )
    return rows
