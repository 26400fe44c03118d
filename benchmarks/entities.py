"""Entity F1 on CoNLL-2003, for its sentences one by one and for its whole documents.

python -m benchmarks.entities eng.testa [--precision int8]
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import mirada
from mirada.evaluation import Example, Span, read_examples, score
from mirada.evaluation.examples import Sentence

MARGIN = 1.0  # that whole documents may lose


def documents(path: Path) -> list[list[Example]]:
    with tempfile.TemporaryDirectory() as folder:
        found, file = [], Path(folder) / "document.conll"
        for text in filter(str.strip, re.split("-DOCSTART-.*", path.read_text("utf-8"))):
            file.write_text(text, "utf-8")
            found.append(read_examples("entities", file))
        return found


def joined(sentences: list[Example], gap: str) -> Example:
    words, spans = Sentence(), []
    words.text, words.starts = "", []
    for sentence in sentences:
        spans += [Span(start + len(words), end + len(words), label) for start, end, label in sentence.gold]
        for number, word in enumerate(sentence.input, 1):
            words.append(word)
            words.starts.append(len(words.text))
            words.text += word + (gap if number == len(sentence.input) else " ")
    return Example(sentences[0].place, words, spans)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="dslim/bert-base-NER")
    parser.add_argument("--precision", choices=["float32", "int8"], default="float32")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    model = mirada.load(arguments.model, precision=arguments.precision, threads=arguments.threads)
    texts, scores = documents(arguments.file), []
    print("| Read as | F1 |\n|---|---|")
    for name, examples in {
        "Sentences": [sentence for text in texts for sentence in text],
        "Documents, with a sentence on each line": [joined(text, "\n") for text in texts],
        "Documents, on one line": [joined(text, " ") for text in texts],
    }.items():
        scores.append(score(model, "entities", examples)["f1"])
        print(f"| {name} | {scores[-1]:.2f} |", flush=True)
    return int(min(scores) < scores[0] - MARGIN)


if __name__ == "__main__":
    sys.exit(main())
