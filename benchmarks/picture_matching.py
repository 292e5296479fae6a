"""How the perceptual hash treats re-saved images and different ones.

python benchmarks/picture_matching.py IMAGE_FOLDER...
"""

import io
import itertools
import random
import sys
from pathlib import Path

from gpro_data.data.images import decode_image, pixel_digest
from gpro_data.data.inspection import perceptual_hash
from gpro_data.data.leaks import MAX_DISTANCE

IMAGES_PER_FOLDER = 150


def match(first, second):
    return (int(first, 16) ^ int(second, 16)).bit_count() <= MAX_DISTANCE


def resaved(image):
    buffer = io.BytesIO()
    image.resize((int(image.width * 0.75), int(image.height * 0.75))).save(buffer, "JPEG", quality=75)
    return decode_image(buffer.getvalue())


for folder in map(Path, sys.argv[1:]):
    files = sorted(map(str, folder.rglob("*.*")))
    chosen = random.Random(0).sample(files, min(IMAGES_PER_FOLDER, len(files)))
    images = {pixel_digest(image): image for image in (decode_image(Path(file).read_bytes()) for file in chosen)}
    hashes = [perceptual_hash(image) for image in images.values()]
    found = sum(map(match, hashes, (perceptual_hash(resaved(image)) for image in images.values())))
    pairs = list(itertools.starmap(match, itertools.combinations(hashes, 2)))
    print(f"{folder}: {found} of {len(hashes)} re-saved images match, and {sum(pairs)} of {len(pairs)} different pairs")
