"""Write the bundled recipes' data: notes about meetings with their facts or a reply, and support tickets with a team.

The phrasings, names, places and tickets are model-written, and are combined here from a fixed seed.
"""

import csv
import io
import json
import random
from collections.abc import Iterable
from pathlib import Path

FOLDER = Path(__file__).resolve().parent.parent / "recipes" / "data"

PHRASINGS = (
    "Meet {who} at the {where} on {day} at {time}.",
    "Can you book the {where} for {day} at {time}? {who} is coming.",
    "{who} asked to catch up on {day}, {time}, at the {where}.",
    "Remind me that I'm seeing {who} at {time} on {day} at the {where}.",
    "On {day} I have coffee with {who} at the {where}, starting at {time}.",
    "Don't forget: {time} this {day}, the {where}, with {who}.",
    "I promised {who} I'd be at the {where} by {time} on {day}.",
    "The {where} works for {who}, so let's say {day} at {time}.",
    "Put {who} in my calendar for {day} at {time}; we'll be at the {where}.",
    "{day} at {time} is the only slot {who} has, and it has to be at the {where}.",
    "Quick note: {who} will wait for me outside the {where} on {day} around {time}.",
    "We moved the chat with {who} to {time} on {day}, still at the {where}.",
    "At {time} next {day}, {who} and I are going to the {where}.",
    "{who} just called and wants to meet at the {where}, {day}, {time}.",
)
NAMES = (
    "Aisha, Ben, Carlos, Dana, Elena, Farid, Grace, Hiro, Ines, Jamal, Kofi, Lena, Marco, Nadia, Oscar, Priya, Quinn, "
    "Rosa, Samir, Tara, Umar, Vera, Wei, Yara, Zoe, Anders, Bianca, Chen, Dmitri, Esther, Felix, Gita, Hassan, Irene"
)
PLACES = (
    "library, train station, north office, corner cafe, town hall, gym, harbour, book shop, science museum, bakery, "
    "main lobby, tennis court, post office, roof terrace, market, dental clinic, bus stop, music school, park gate, "
    "hotel bar, swimming pool, art gallery, noodle bar, community centre"
)
# With few places to choose from, the model learns them by heart instead of learning to copy.
QUALIFIERS = (
    "old, new, little, grand, riverside, hilltop, central, east, west, royal, student, public, blue, green, golden, "
    "downtown, village, campus, seaside, underground, historic, modern, tiny, busy, quiet, famous, French, Italian, "
    "Korean, Turkish, vegan, vintage, winter, summer, evening, family, private, upper, lower, nearest"
)
UNSEEN_NAMES = "Matilda, Joaquin, Noor, Sven, Keiko, Tobias, Amara, Lucas, Ingrid, Ravi, Colette, Emeka"
UNSEEN_PLACES = "airport, botanical garden, cinema, ferry dock, ice rink, pizza place, law firm, zoo, climbing wall"
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
TIMES = ("8am", "9am", "9:30am", "10am", "11:15am", "noon", "1pm", "2:30pm", "3pm", "4:45pm", "5pm", "6:30pm", "7pm")
WORDY = "Certainly! I am delighted to help. I have noted your meeting with {who} at the {where} on {day} at {time}."
BRIEF = "{day} {time}: {who}, {where}."
# Each team's tickets. The last three occur in the test rows only.
TICKETS = {
    "billing": (
        "I was charged twice for the {item}|why does my invoice for the {item} show an extra fee|please send me a "
        "receipt for the {item}|my card was declined when I paid for the {item}|the discount was not applied to the "
        "{item}|can I pay for the {item} in instalments|the price on my statement is higher than the {item} cost|I "
        "need the VAT on the {item} shown on the bill|money left my bank twice for one {item}|the invoice for the "
        "{item} has the wrong amount|do you accept payment by transfer for the {item}"
    ),
    "delivery": (
        "my {item} still has not arrived|where is the parcel with my {item}|the tracking number for the {item} does "
        "not work|can the courier bring the {item} on Saturday|the {item} was left at the wrong house|how long does "
        "shipping take for the {item}|please send the {item} to my office instead|I was out when the driver came "
        "with the {item}|it is two weeks late and no {item} has come|the courier says the {item} is stuck in a "
        "depot|when will the {item} be shipped"
    ),
    "returns": (
        "I want to send the {item} back|how do I get a refund for the {item}|can I exchange the {item} for another "
        "colour|I changed my mind about the {item}|please email me a return label for the {item}|the {item} is too "
        "big, can I swap it|how many days do I have to return the {item}|I do not need the {item} after all|will you "
        "take back an unopened {item}|I would like to return the {item} I was given|may I trade the {item} for a "
        "smaller one"
    ),
    "repairs": (
        "the {item} stopped working after a week|my {item} will not switch on|the {item} makes a strange noise|is "
        "the broken {item} covered by the warranty|can someone fix my {item}|the {item} gets very hot and shuts "
        "down|a button has fallen off the {item}|I need a spare part for the {item}|smoke came out of the {item}|the "
        "{item} is dead since this morning|who can repair a cracked {item}"
    ),
    "account": (
        "I forgot my password and cannot see my {item} order|I cannot log in to review the {item}|please change the "
        "email address on my profile|delete my account and all my data|my account was locked after I ordered the "
        "{item}|the sign-in code never reaches my phone|stop sending me the newsletter|someone else seems to use my "
        "login|how do I reset my password|the site says my username does not exist|I want to close my profile"
    ),
    "product_advice": (
        "which {item} would you recommend for a student|does the {item} come in black|what are the dimensions of the "
        "{item}|will the {item} be in stock again|how much power does the {item} use|is the new {item} better than "
        "last year's|would the {item} suit a small flat|what is the {item} made of|how heavy is the {item}|do you "
        "sell a quieter {item}|what is the best {item} for a family"
    ),
}
ITEMS = "kettle, toaster, lamp, printer, blender, speaker, heater, fan, monitor, camera, radio, coffee maker"
OPENINGS = ("", "", "Hello, ", "Hi, ", "Good morning, ", "Sorry to bother you, but ", "Quick one: ")
CLOSINGS = (".", ".", ". Thanks!", ". Please help.", ". Can you look into it?")


def tickets(count: int, phrasings: slice, seed: int) -> list[list[str]]:
    """Return support tickets, each with the team that should handle it."""
    draw = random.Random(seed)
    found: dict[str, str] = {}
    while len(found) < count:
        team = [*TICKETS][len(found) % len(TICKETS)]
        core = draw.choice(TICKETS[team].split("|")[phrasings]).format(item=draw.choice(ITEMS.split(", ")))
        text = draw.choice(OPENINGS) + core + draw.choice(CLOSINGS)
        found[text[0].upper() + text[1:]] = team
    return [[*each] for each in draw.sample([*found.items()], count)]


def table(rows: Iterable[list[str]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue()


def notes(count: int, names: str, places: list[str], seed: int) -> list[tuple[str, dict[str, str]]]:
    """Return notes about meetings, each with the facts that it states."""
    draw = random.Random(seed)
    choices = {"who": names.split(", "), "where": places, "day": DAYS, "time": TIMES}
    found: dict[str, dict[str, str]] = {}
    while len(found) < count:
        facts = {field: draw.choice(options) for field, options in choices.items()}
        found[draw.choice(PHRASINGS).format(**facts)] = facts
    return list(found.items())


def lines(rows: Iterable[dict[str, str]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def files() -> dict[Path, str]:
    plain = PLACES.split(", ")
    places = [f"{qualifier} {place}" for qualifier in QUALIFIERS.split(", ") for place in plain] + plain * 20
    seen, unseen = notes(400, NAMES, places, seed=0), notes(32, UNSEEN_NAMES, UNSEEN_PLACES.split(", "), seed=1)
    written: dict[str, str] = {}
    for split, for_json, for_replies, for_pairs in (
        ("train", seen, seen[:200], seen[200:280]),
        ("eval", unseen, unseen[:12], unseen[:12]),
    ):
        written[f"meetings_{split}"] = lines({"prompt": note, "completion": json.dumps(f)} for note, f in for_json)
        # With its article, a place has the same tokens as in the note, so a small model can copy one that is new to it.
        written[f"notes_{split}"] = lines(
            {"prompt": note, "completion": json.dumps(f | {"where": f"the {f['where']}"})} for note, f in for_json
        )
        # Most replies are wordy, so the first step learns both styles and favours that one.
        written[f"replies_{split}"] = lines(
            {"prompt": note, "completion": (BRIEF if number % 3 == 2 else WORDY).format(**facts)}
            for number, (note, facts) in enumerate(for_replies)
        )
        written[f"reply_pairs_{split}"] = lines(
            {"prompt": note, "chosen": BRIEF.format(**facts), "rejected": WORDY.format(**facts)}
            for note, facts in for_pairs
        )
    tables = {
        "train": [["text", "team"], *tickets(360, slice(-3), seed=0)],
        "test": [["text", "team"], *tickets(60, slice(-3, None), seed=1)],
        "new": [["id", "text"], *([f"T-{at}", text] for at, (text, _) in enumerate(tickets(12, slice(None), 2), 101))],
    }
    return {FOLDER / f"{name}.jsonl": text for name, text in written.items()} | {
        FOLDER / f"tickets_{name}.csv": table(rows) for name, rows in tables.items()
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
