import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from langchain_hivemem import HiveMemError, LocalEmbeddings
from langchain_hivemem.search import embeddings
from langchain_hivemem.search.embeddings.local import DEFAULT_MODEL, locate
from tests.support.embeddings import dead_endpoint
from tests.support.processes import run_python, start_python


@pytest.fixture
def model_folder(tmp_path):
    folder, onnx = locate(DEFAULT_MODEL, None)
    (tmp_path / "tokenizer.json").symlink_to(folder / "tokenizer.json")
    (tmp_path / "model.onnx").symlink_to(onnx)
    return tmp_path


def add_modules(folder, **configs):
    modules = [{"path": name, "type": f"sentence_transformers.models.{name}"} for name in configs]
    (folder / "modules.json").write_text(json.dumps(modules))
    for name, config in configs.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))


def test_a_question_is_nearest_to_its_answer():
    model = LocalEmbeddings()
    texts = ["The invoice is overdue by a month", "Puppies need walks", "It will rain"]
    cosines = np.array(model.embed_documents(texts)) @ model.embed_query("caring for a young dog")
    assert cosines.argmax() == 1


def test_any_text_gives_a_unit_vector_in_input_order():
    model = LocalEmbeddings()
    texts = ["a longer text about trains", "", "word " * 100_000, "\0\ud800", "a b", "c d"]
    vectors = np.array(model.embed_documents(texts))
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-4)
    assert all(vectors[n] @ model.embed_query(text) > 0.98 for n, text in enumerate(texts))
    assert model.embed_documents([]) == []


def test_the_setting_chooses_a_folder(model_folder, monkeypatch):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_MODEL", str(model_folder))
    assert str(model_folder) in repr(embeddings.from_settings())
    assert embeddings.from_settings().embed_query("tea") == LocalEmbeddings().embed_query("tea")


def test_a_models_dense_layer_is_applied(model_folder):
    add_modules(
        model_folder,
        Pooling={"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
        Dense={"activation_function": "torch.nn.modules.linear.Identity"},
    )
    weights = {"linear.weight": np.eye(384, dtype="f")[:8]}
    save_file(weights, model_folder / "Dense" / "model.safetensors")
    first = np.array(LocalEmbeddings().embed_query("tea")[:8])
    expected = pytest.approx(first / np.linalg.norm(first), abs=1e-4)
    assert LocalEmbeddings(model_folder).embed_query("tea") == expected


@pytest.mark.parametrize(
    ("prompts", "default", "before_query", "before_document"),
    [
        ({"query": "ask: ", "passage": "text: "}, None, "ask: ", "text: "),
        ({"query": "", "document": "", "corpus": "text: "}, None, "", "text: "),
        ({"any": "say: "}, "any", "say: ", "say: "),
        ({"any": "say: ", "query": "ask: "}, "any", "ask: ", "say: "),
    ],
)
def test_a_models_prompts_are_used(model_folder, prompts, default, before_query, before_document):
    config = {"prompts": prompts, "default_prompt_name": default}
    (model_folder / "config_sentence_transformers.json").write_text(json.dumps(config))
    model, plain = LocalEmbeddings(model_folder), LocalEmbeddings()
    assert model.embed_query("tea") == plain.embed_query(f"{before_query}tea")
    assert model.embed_documents(["tea"]) == plain.embed_documents([f"{before_document}tea"])


def test_a_prompt_can_be_left_out_of_the_pooling(model_folder):
    prompt = "a long question about railway timetables: "
    config = json.dumps({"prompts": {"query": prompt}})
    (model_folder / "config_sentence_transformers.json").write_text(config)
    add_modules(model_folder, Pooling={"pooling_mode": "mean", "include_prompt": False})
    tea, prompted = map(LocalEmbeddings().embed_query, ["green tea", f"{prompt}green tea"])
    assert (
        np.dot(LocalEmbeddings(model_folder).embed_query("green tea"), tea)
        > np.dot(prompted, tea) + 0.05
    )


def test_a_models_pooling_mode_is_used(model_folder):
    add_modules(model_folder, Pooling={"pooling_mode_cls_token": True})
    vectors = [
        model.embed_query("tea") for model in (LocalEmbeddings(model_folder), LocalEmbeddings())
    ]
    assert np.dot(*vectors) < 0.9


def test_the_padding_and_truncation_in_a_tokenizers_file_are_ignored(model_folder):
    file = model_folder / "tokenizer.json"
    config = json.loads(file.read_bytes())
    config["truncation"] = {
        "direction": "Left",
        "max_length": 4,
        "strategy": "LongestFirst",
        "stride": 0,
    }
    config["padding"] = {
        "direction": "Right",
        "pad_id": 0,
        "pad_to_multiple_of": None,
        "pad_token": "[PAD]",
        "pad_type_id": 0,
        "strategy": {"Fixed": 64},
    }
    file.unlink()
    file.write_text(json.dumps(config))
    (model_folder / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    truncating, default_model = LocalEmbeddings(model_folder), LocalEmbeddings()
    assert truncating.embed_query("tea") == default_model.embed_query("tea")
    # Two of the eight tokens mark the start and the end.
    six = "one two three four five six"
    assert truncating.embed_query(f"{six} seven eight") == default_model.embed_query(six)


def test_the_error_names_a_folder_without_a_usable_model(tmp_path):
    with pytest.raises(HiveMemError, match=f"{tmp_path} has no ONNX file"):
        LocalEmbeddings(tmp_path).embed_query("tea")
    with pytest.raises(HiveMemError, match="missing does not exist"):
        LocalEmbeddings(tmp_path / "missing").embed_query("tea")
    (tmp_path / "model.onnx").write_text("not a model")
    with pytest.raises(HiveMemError, match=f"cannot run the embedding model {tmp_path}"):
        LocalEmbeddings(tmp_path).embed_query("tea")


def test_first_use_downloads_with_a_progress_bar_and_then_needs_no_network(tmp_path):
    code = "import langchain_hivemem as h; print(len(h.LocalEmbeddings().embed_query('tea')))"
    # tqdm draws for a pipe too when it is given a position.
    environment = os.environ | {"HF_HOME": str(tmp_path), "TQDM_POSITION": "-1"}
    environment.pop("HF_HUB_DISABLE_PROGRESS_BARS", None)
    out, err = start_python(code, env=environment).communicate()
    assert out == "384\n", err
    assert "model_quantized.onnx" in err
    assert "100%" in err
    with dead_endpoint() as hub:
        assert run_python(code, env=environment | {"HF_ENDPOINT": hub}) == "384\n"


@pytest.mark.parametrize("silent", [False, True], ids=["refused", "unanswered"])
def test_with_no_network_notes_save_and_are_found_with_one_warning(tmp_path, silent):
    code = """
        import sys
        from langchain_hivemem import Notes
        from langchain_hivemem.search.embeddings import local
        from langchain_hivemem.search import embedder

        local._HUB_TIMEOUT_SECONDS, embedder._SLOW_SECONDS = 0.3, 0.2
        notes = Notes(sys.argv[1], project="shop")
        for text in ("Sessions live in Redis", "Deploys run at noon"):
            notes.remember(text)
        print(*(note.text for note in notes.search("redis")))
    """
    with dead_endpoint(silent=silent) as hub:
        environment = os.environ | {"HF_HOME": str(tmp_path / "cache"), "HF_ENDPOINT": hub}
        out, err = start_python(code, tmp_path / "memory", env=environment).communicate(timeout=60)
    assert out == "Sessions live in Redis\n"
    [warning] = err.splitlines()
    assert f"cannot download the embedding model {DEFAULT_MODEL}" in warning
    assert "still saved and found by keyword" in warning
