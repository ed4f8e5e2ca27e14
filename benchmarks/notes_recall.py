"""Recall@10 of `Notes.search`.

    python -m benchmarks.notes_recall DATA

DATA is JSON: `[{"notes": [text, ...], "questions": [{"question": text, "evidence": [index]}]}]`.
Each conversation's notes are saved in a separate project, oldest first. Recall@10 is the share of
a question's evidence among the ten results, averaged over the questions. For the last row, the
notes are saved in random order, so that a note's neighbours are unrelated to it.
"""

import json
import random
import statistics
import sys
from functools import cache
from pathlib import Path

from langchain_core.embeddings import Embeddings

from benchmarks.measure import new_folder, report
from langchain_hivemem import HiveStore, LocalEmbeddings, Notes
from tests.support.servers import Postgres


class Remembered(Embeddings):
    """The default model with a cache, so that each text is embedded once for all the stores."""

    def __init__(self):
        self.local, self.documents = LocalEmbeddings(), {}
        self.query = cache(self.local.embed_query)

    def embed_documents(self, texts):
        new = [text for text in texts if text not in self.documents]
        self.documents.update(zip(new, self.local.embed_documents(new), strict=True))
        return [self.documents[text] for text in texts]

    def embed_query(self, text):
        return self.query(text)


def measure_recall(location, embeddings, conversations, modes, shuffled=False):
    shares = {mode: [] for mode in modes}
    with HiveStore(location, index={"embed": embeddings}) as store:
        for number, conversation in enumerate(conversations):
            notes = Notes(store, project=f"conversation {number}")
            texts = [text.strip() for text in conversation["notes"]]
            order = random.Random(0).sample(texts, len(texts)) if shuffled else texts
            notes.remember_many({"text": text} for text in order)
            for question in conversation["questions"]:
                evidence = [texts[index] for index in set(question["evidence"])]
                for mode in modes:
                    found = {note.text for note in notes.search(question["question"], mode=mode)}
                    shares[mode].append(statistics.mean(text in found for text in evidence))
    return {mode: statistics.mean(shares[mode]) for mode in modes}


def main(path):
    conversations, embeddings = json.loads(path.read_bytes()), Remembered()
    sqlite = measure_recall(
        new_folder(), embeddings, conversations, ["hybrid", "keyword", "semantic"]
    )
    with Postgres() as server:
        postgres = measure_recall(server.create_database(), embeddings, conversations, ["hybrid"])
    shuffled = measure_recall(new_folder(), embeddings, conversations, ["hybrid"], shuffled=True)
    rows = {
        "The defaults": sqlite["hybrid"],
        "The defaults, on PostgreSQL": postgres["hybrid"],
        "Keyword alone": sqlite["keyword"],
        "Semantic alone": sqlite["semantic"],
        "The defaults, notes saved in random order": shuffled["hybrid"],
    }
    question_count = sum(len(conversation["questions"]) for conversation in conversations)
    report(
        f"Recall@10, {question_count} questions",
        ["Search", "Recall"],
        [[name, f"{share:.3f}"] for name, share in rows.items()],
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    main(Path(sys.argv[1]))
