"""Made-up data that a tiny model learns in a second or two, and a way into the middle of a run."""

import json
import random

import numpy as np
from PIL import Image
from safetensors.torch import load_file

from mirada.training.cluster import Cluster
from mirada.training.learner import Learner
from mirada.training.objectives import OBJECTIVES
from mirada.training.plan import Plan
from mirada.training.settings import Settings

SMALL = {"layers": 1, "width": 32, "threads": 1}
CATALAN = {"cat": "gat", "dog": "gos", "sun": "sol", "sea": "mar", "red": "roig", "bread": "pa", "night": "nit"}
SOUNDS = {"cat": "meows", "dog": "barks", "cow": "moos", "owl": "hoots"}
PEOPLE, PLACES = ["Anna", "Jordi Puig", "Marta"], ["Girona", "Vic", "La Paz"]


def words(draw, least=2, most=4):
    return draw.sample(list(CATALAN), draw.randint(least, most))


def text(folder, lines=300):
    draw = random.Random(0)
    return written(folder / "text.txt", (f"the {a} {b} ." for a, b in draw.choices(list(SOUNDS.items()), k=lines)))


def translations(folder, rows=300):
    draw = random.Random(0)
    pairs = (f"{' '.join(w)}\t{' '.join(CATALAN[x] for x in w)}" for w in (words(draw, 4, 4) for _ in range(rows)))
    return written(folder / "pairs.tsv", ["source\ttarget", *pairs])


def matches(folder):
    return written(
        folder / "matches.csv", ["query,document", *(f"the {a},el {b}" for a, b in list(CATALAN.items())[:6])]
    )


def summaries(folder, rows=200):
    draw = random.Random(0)
    pairs = (f"{' '.join([*words(draw), a])},it {b}" for a, b in draw.choices(list(SOUNDS.items()), k=rows))
    return written(folder / "summaries.csv", ["text,summary", *pairs])


def chats(folder, rows=40):
    turns = ([("user", a), ("assistant", b)] for a, b in list(SOUNDS.items()) * (rows // 4))
    return conversations(folder, turns)


def conversations(folder, turns):
    rows = ({"messages": [{"role": role, "content": said} for role, said in each]} for each in turns)
    return written(folder / "chats.jsonl", map(json.dumps, rows))


def uneven_chats(folder):
    """With a token for each byte, and the end token, the replies have 3, 5, 40 and 60 tokens."""
    draw = random.Random(0)
    replies = ("".join(draw.choices("abcdefg", k=length - 1)) for length in (3, 5, 40, 60))
    return conversations(folder, ([("user", "go"), ("assistant", reply)] for reply in replies))


def reviews(folder, rows=160):
    draw = random.Random(0)
    moods = draw.choices([("good", "glad"), ("bad", "sad")], k=rows)
    return written(folder / "reviews.csv", ["text,label", *(f"{' '.join(words(draw))} {a},{b}" for a, b in moods)])


def genes(folder, rows=200):
    draw, lines = random.Random(0), ["sequence\tlabel"]
    for motif, label in draw.choices([("TATATA", "box"), ("GCGCGC", "island")], k=rows):
        lines.append(f"{''.join(draw.choices('ACGT', k=9))}{motif}{''.join(draw.choices('ACGTN', k=4))}\t{label}")
    return written(folder / "genes.tsv", lines)


def tagged(folder, rows=150):
    draw, lines = random.Random(0), []
    for _ in range(rows):
        parts = [(draw.choice(PEOPLE), "PER"), (draw.choice(PLACES), "LOC"), *((word, "") for word in words(draw))]
        for part, kind in draw.sample(parts, len(parts)):
            tags = ["B-" + kind, "I-" + kind] if kind else ["O"]
            lines += map("{}\t{}".format, part.split(), tags)
        lines.append("")
    return written(folder / "tagged.conll", lines)


def questions(folder, rows=150, filler=3):
    draw, paragraphs = random.Random(0), []
    for _ in range(rows):
        before, after = (" ".join(draw.choices(list(CATALAN), k=draw.randint(1, filler))) for _ in range(2))
        answer = {"text": draw.choice(PLACES), "answer_start": len(before) + 1}
        asked = {"question": "where", "answers": [answer]}
        paragraphs.append({"context": f"{before} {answer['text']} {after}", "qas": [asked]})
    return written(folder / "squad.json", [json.dumps({"data": [{"paragraphs": paragraphs}]})])


def pictures(folder, count=12):
    draw = np.random.default_rng(0)
    for number in range(count):
        channel, pixels = number % 2, draw.integers(0, 100, (20, 24, 3), np.uint8)
        pixels[..., channel] += 150
        (place := folder / "pictures" / ["red", "green"][channel]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(place / f"{number}.png")
    return folder / "pictures"


def masks(folder, count=12):
    """The left or the top of each picture is red."""
    draw = np.random.default_rng(0)
    for part in ("images", "masks"):
        (folder / "scenes" / part).mkdir(parents=True)
    for number in range(count):
        pixels, mask = draw.integers(0, 80, (40, 60, 3), np.uint8), np.zeros((40, 60), np.uint8)
        mask[np.s_[:, :30] if number % 2 else np.s_[:20]] = 1
        pixels[..., 0] += 170 * mask
        mask[0, 0] = 255
        Image.fromarray(pixels).save(folder / "scenes" / "images" / f"{number}.jpg")
        Image.fromarray(mask).save(folder / "scenes" / "masks" / f"{number}.png")
    written(folder / "scenes" / "labels.txt", ["dark", "red"])
    return folder / "scenes"


def written(path, lines):
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def objective(task, data, cache, **options):
    made = OBJECTIVES[task](Settings({"task": task, "data": data, **options}))
    made.prepare(cache)
    return made


def learner(task, data, cache, **options):
    made = objective(task, data, cache, **options)
    return made, Learner(made, Plan(made), Cluster(made.settings.hardware))


def weights(folder):
    return load_file(folder / "model.safetensors")


def logged(folder, key="loss"):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row[key] for row in rows if key in row]
