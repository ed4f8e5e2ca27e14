import json
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from langchain_hivemem import Hive


def exported(notes, user_id, dataset, **parts):
    """Return the records of one file in a user's export."""
    with TemporaryDirectory() as folder, Hive(notes=notes, **parts) as hive:
        path = Path(folder, "export.zip")
        hive.export_user(user_id, path)
        with ZipFile(path) as archive:
            return [json.loads(line) for line in archive.read(f"{dataset}.jsonl").splitlines()]
