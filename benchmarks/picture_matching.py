"""How the perceptual hash treats re-saved images and different ones.

python benchmarks/picture_matching.py IMAGE_FOLDER...
"""

import argparse
import io
import itertools
import random
import tempfile
from pathlib import Path

from PIL import Image

from gpro_data import write_charts
from gpro_data.data.images.inspection import perceptual_hash
from gpro_data.data.images.pixels import decode_image, pixel_digest
from gpro_data.data.leaks import MAX_DISTANCE

IMAGES_PER_FOLDER = 150


def match(first, second):
    return (int(first, 16) ^ int(second, 16)).bit_count() <= MAX_DISTANCE


def resaved(image):
    buffer = io.BytesIO()
    image.resize((int(image.width * 0.75), int(image.height * 0.75))).save(buffer, "JPEG", quality=75)
    return decode_image(buffer.getvalue())


def measure(folder):
    files = sorted(str(file) for file in folder.rglob("*.*") if file.suffix.lower() in Image.registered_extensions())
    chosen = random.Random(0).sample(files, min(IMAGES_PER_FOLDER, len(files)))
    images = {pixel_digest(image): image for image in (decode_image(Path(file).read_bytes()) for file in chosen)}
    hashes = [perceptual_hash(image) for image in images.values()]
    found = sum(map(match, hashes, (perceptual_hash(resaved(image)) for image in images.values())))
    pairs = list(itertools.starmap(match, itertools.combinations(hashes, 2)))
    print(f"{folder}: {found} of {len(hashes)} re-saved images match, and {sum(pairs)} of {len(pairs)} different pairs")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("folders", type=Path, nargs="*", default=[])
    given.add_argument("--tiny", action="store_true", help="only check that this runs, on generated data")
    options = parser.parse_args()
    if options.tiny:
        with tempfile.TemporaryDirectory() as folder:
            write_charts(Path(folder, "charts.jsonl"), 3)
            measure(Path(folder))
    for folder in options.folders:
        measure(folder)


if __name__ == "__main__":
    main()
