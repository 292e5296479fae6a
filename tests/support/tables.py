"""Images of tables, for OCR."""

from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont


def table_image(rows, header_colour="navy"):
    """Ruled, with the first row in white on colour."""
    image = Image.new("RGB", (150 * len(rows[0]) + 1, 32 * len(rows) + 1), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.truetype(findfont("DejaVu Sans"), 16)
    for down, row in enumerate(rows):
        for across, text in enumerate(row):
            left, top = 150 * across, 32 * down
            draw.rectangle((left, top, left + 150, top + 32), None if down else header_colour, "grey")
            draw.text((left + 8, top + 6), text, "black" if down else "white", font)
    return image
