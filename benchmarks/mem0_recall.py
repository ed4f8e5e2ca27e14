"""Evidence in the prompt with mem0: `python -m benchmarks.mem0_recall DATA ...`.

The data, the embedding model, the budget and the measure are those of `recall`. mem0 stores each
message with `infer=False`, in its default local Qdrant. This is not its LLM mode, which extracts
facts. Without its optional spaCy and fastembed, it searches by meaning only.

Its results fill the budget in their order, each as one line with its date, and one that does not
fit is skipped. A follow-up is also tried with the user's previous message before it in the query.
"""

import argparse
import json
import logging
import os
from pathlib import Path

from benchmarks import recall
from benchmarks.measure import new_folder, report
from benchmarks.notes_recall import Remembered
from langchain_hivemem.messages.tokens import count_tokens

BUDGET = 8000 // 6  # That of a default hive.
RESULTS = 100


def open_mem0(embeddings):
    os.environ["MEM0_TELEMETRY"] = "False"
    from mem0 import Memory

    folder = new_folder()
    vectors = {"path": str(folder / "qdrant"), "embedding_model_dims": 384}
    return Memory.from_config(
        {
            "embedder": {"provider": "langchain", "config": {"model": embeddings}},
            "vector_store": {"provider": "qdrant", "config": vectors},
            "llm": {"provider": "openai", "config": {"api_key": "It is never called."}},
            "history_db_path": str(folder / "history.db"),
        }
    )


def store(memory, user):
    for turn, (speaker, note) in enumerate(zip(user["speakers"], user["notes"], strict=True)):
        has_name = speaker not in ("user", "assistant")
        message = {
            "role": "user" if has_name else speaker,
            "content": note if has_name else note.removeprefix(f"{speaker}: "),
        }
        memory.add([message], user_id=recall.USER, metadata={"turn": turn}, infer=False)


def ask(memory, user, question, *, with_context):
    before = [line for line in question.get("before", []) if line.startswith("user: ")]
    context = [line.removeprefix("user: ") for line in before[-1:]] if with_context else []
    query = " ".join([*context, question["question"]])
    found = memory.search(query, filters={"user_id": recall.USER}, top_k=RESULTS)["results"]
    added, tokens, ids = "", 0, []
    for turn in (result["metadata"]["turn"] for result in found):
        line = f"{user['times'][turn][:10]} {user['notes'][turn]}\n"
        if tokens + (size := count_tokens(line)) <= BUDGET:
            added, tokens = added + line, tokens + size
            ids.append(f"{recall.KEY}-{turn}")
    kind = "" if recall.is_answerable(question) else "unrelated"
    return recall.Outcome(recall.evidence_share(question, added, ids), tokens, kind)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    os.environ.pop("HIVEMEM_TOKENIZER", None)
    logging.getLogger("mem0").setLevel(logging.ERROR)
    embeddings, rows = Remembered(), []
    for path in parser.parse_args().data:
        runs = {False: [], True: []}
        for user in json.loads(path.read_bytes()):
            store(memory := open_mem0(embeddings), user)
            for with_context, outcomes in runs.items():
                outcomes += [
                    ask(memory, user, question, with_context=with_context)
                    for question in user["questions"]
                ]
        for kind in sorted({outcome.kind for outcome in runs[False]}):
            cells = [recall.cell(recall.mean_of(outcomes, kind)) for outcomes in runs.values()]
            rows.append([f"{path.stem.removesuffix('-dev')} {kind}", *cells])
    headings = ["Questions", "The question alone", "With the previous message"]
    report("mem0: evidence in the prompt (and added tokens)", headings, rows)


if __name__ == "__main__":
    main()
