"""How often a file's encoding is read rightly, read wrongly or refused, on tables of the system's translations."""

import gettext
import random
import re
from argparse import ArgumentParser
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from ftpipe.data.sources.file_formats import encoding_advice, encoding_of
from ftpipe.pipeline.errors import InputError

# The languages of each group, and their encodings.
_GROUPS = {
    "Western European": ("fr de es it pt_BR sv da nl fi", "cp1252 iso8859-15 mac_roman cp850"),
    "Central European": ("pl cs hu sk hr", "cp1250 iso8859-2 cp852 mac_latin2"),
    "Cyrillic": ("ru uk bg", "cp1251 koi8-u cp866 iso8859-5 mac_cyrillic"),
    "Greek": ("el", "cp1253 iso8859-7 cp737"),
    "Turkish": ("tr", "cp1254 cp857"),
    "Baltic": ("lt et", "cp1257 iso8859-13"),
    "Hebrew": ("he", "cp1255 iso8859-8"),
    "Arabic": ("ar", "cp1256 iso8859-6"),
    "Thai": ("th", "cp874"),
    "Japanese": ("ja", "cp932 euc_jp"),
    "Chinese": ("zh_CN zh_TW", "gbk cp950"),
    "Korean": ("ko", "cp949"),
}
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le")
_ROWS = (2, 10, 50, 300, 2000)
_OUTCOMES = ("right", "wrong", "refused", "guess was wrong", "right one offered", "right one first")


def translations(locales: Path, language: str) -> list[tuple[str, str]]:
    pairs: dict[str, str] = {}
    for path in sorted((locales / language).glob("LC_MESSAGES/*.mo")):
        with path.open("rb") as file, suppress(OSError, ValueError, IndexError):
            pairs |= vars(gettext.GNUTranslations(file))["_catalog"]
    sentences = [(english, own) for english, own in pairs.items() if isinstance(english, str) and english.isascii()]
    return [pair for pair in sentences if 25 < len(pair[0]) < 200 and not re.search(r"[%\n<_=\t;]", "".join(pair))]


def tables(pairs: list[tuple[str, str]], draw: random.Random) -> Iterator[str]:
    """Yield tables that are all in one language, that have its answers, and that have a few of its words."""
    words = [word for _, own in pairs for word in own.split(" ") if not word.isascii()]
    for rows in _ROWS if len(words) > 100 else ():
        picked = draw.choices(pairs, k=rows)
        few = [(a, f"Ask {draw.choice(words)}" if at % 30 == 1 else a) for at, (a, _) in enumerate(picked)]
        for table in ([(draw.choice(pairs)[1], own) for _, own in picked], picked, few):
            yield "question;answer\n" + "".join(f"{a};{b}\n" for a, b in table)


def outcomes(path: Path, text: str, codec: str) -> list[str]:
    path.write_bytes(content := text.encode(codec))

    def reads_rightly(name: str) -> bool:
        return content.decode(name, "replace").removeprefix("\ufeff") == text

    try:
        found = encoding_of(str(path), None, head_only=False)
    except InputError:
        return ["refused"]
    if found.is_sure:
        return ["right" if reads_rightly(found.codec) else "wrong"]
    offered = list(map(reads_rightly, re.findall(r"^  data\.encoding=(\S+)", encoding_advice(str(path)), re.M)))
    marks = (True, not reads_rightly(found.codec), any(offered), any(offered[:1]))
    return [name for name, holds in zip(_OUTCOMES[2:], marks, strict=True) if holds]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--locales", type=Path, default=Path("/usr/share/locale"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw, counts = random.Random(options.seed), defaultdict[str, Counter[str]](Counter)
    with TemporaryDirectory() as folder:
        for group, (languages, codecs) in _GROUPS.items():
            known = [translations(options.locales, language) for language in languages.split()]
            for pairs, codec in product(known, (*codecs.split(), *_UNICODE)):
                fitting = [pair for pair in pairs if pair[1].encode(codec, "replace").decode(codec) == pair[1]]
                for text in tables(fitting, draw):
                    if not text.isascii():
                        found = outcomes(Path(folder, "rows.csv"), text, codec)
                        for name in (codec,) if codec in _UNICODE else (group, "all but Unicode"):
                            counts[name].update(found)
    print(f"| Files | {' | '.join(_OUTCOMES)} |")
    for name, own in sorted(counts.items()):
        print(f"| {name} | {' | '.join(str(own[outcome]) for outcome in _OUTCOMES)} |")


if __name__ == "__main__":
    main()
