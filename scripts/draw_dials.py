"""Draw the pictures of the recipe `dials`, and write its rows. The questions are model-written."""

import json
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path(__file__).resolve().parent.parent / "recipes" / "data" / "dials"
DIRECTIONS = ("north", "east", "south", "west")
COLOURS = ("red", "blue", "green", "black", "purple")
_SIDE = 128


def dial(direction: int, colour: str, chance: random.Random) -> Image.Image:
    """Draw a needle on a face of some size and shade, a little off centre and a little off its direction."""
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    pen, radius = ImageDraw.Draw(image), chance.randint(44, 56)
    x, y = (_SIDE // 2 + chance.randint(-6, 6) for _ in range(2))
    shade = chance.choice(("ivory", "lavender", "honeydew", "mistyrose"))
    pen.ellipse((x - radius, y - radius, x + radius, y + radius), shade, "gray", 3)
    angle = math.radians(90 * direction + chance.uniform(-20, 20))
    pen.line((x, y, x + 0.85 * radius * math.sin(angle), y - 0.85 * radius * math.cos(angle)), colour, 6)
    pen.ellipse((x - 6, y - 6, x + 6, y + 6), "gray")
    return image.quantize(8)


def write(folder: Path) -> None:
    chance = random.Random(0)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 96), ("eval", 32)):
        rows = []
        for number in range(count):
            direction, path = number % len(DIRECTIONS), f"pictures/{split}_{number:02}.png"
            dial(direction, chance.choice(COLOURS), chance).save(folder / path, optimize=True)
            rows.append(
                {"image": path, "question": "Which way does the needle point?", "answer": DIRECTIONS[direction]}
            )
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    write(FOLDER)
