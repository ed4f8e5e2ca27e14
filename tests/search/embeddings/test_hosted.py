import pytest

from langchain_hivemem import Notes, settings
from langchain_hivemem.search import embeddings
from tests.support.embeddings import EmbeddingServer, dead_endpoint


@pytest.fixture(params=["openai", "gemini"])
def provider(request, monkeypatch):
    with EmbeddingServer(key="right-key") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.url)
        settings.save("embedding.provider", request.param)
        server.name = request.param
        yield server


def test_a_provider_embeds_notes_and_queries_with_the_chosen_model(provider, folder):
    settings.save(f"{provider.name}.api_key", "right-key")
    settings.save("embedding.model", "chosen-model")
    with Notes(folder, project="shop") as notes:
        notes.remember_many([{"text": "green tea"}, {"text": "black coffee"}])
        [best, _] = notes.search("green tea", mode="semantic")
    assert (best.text, best.score) == ("green tea", pytest.approx(1))
    assert ["chosen-model" in str(request) for request in provider.requests] == [True, True]


def test_the_key_defaults_to_the_providers_own_variable(provider, monkeypatch):
    monkeypatch.setenv(f"{provider.name.upper()}_API_KEY", "right-key")
    assert len(embeddings.from_settings().embed_query("缓" * 50_000)) == 64
    assert 2000 < str(provider.requests).count("缓") <= 8192 // 3


def test_a_rejected_api_key_loses_no_note_and_is_never_logged(provider, folder, caplog):
    settings.save(f"{provider.name}.api_key", "wrong-key")
    with Notes(folder, project="shop") as notes:
        notes.remember("green tea")
        assert [note.text for note in notes.search("tea")] == ["green tea"]
    [warning] = caplog.messages
    assert "Incorrect key: ***" in warning

    settings.save(f"{provider.name}.api_key", "right-key")
    with Notes(folder, project="shop") as notes:
        assert notes.search("green tea", mode="semantic")[0].score == pytest.approx(1)


def test_a_request_to_a_stalled_provider_times_out(provider, folder, monkeypatch, caplog):
    monkeypatch.setattr(embeddings.hosted, "_TIMEOUT_SECONDS", 0.05)
    settings.save(f"{provider.name}.api_key", "right-key")
    with dead_endpoint(silent=True) as url, Notes(folder, project="shop") as notes:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", url)
        note = notes.remember("green tea")
        assert [found.id for found in notes.search("tea")] == [note.id]
    assert "timed out" in caplog.text


def test_multilingual_is_a_short_name_that_a_provider_ignores():
    settings.save("embedding.model", "multilingual")
    assert "sentence-transformers/distiluse-base-multilingual-cased-v2" in repr(
        embeddings.from_settings()
    )
    settings.save("embedding.provider", "openai")
    assert embeddings.from_settings().model == "text-embedding-3-small"


def test_provider_none_turns_embeddings_off():
    settings.save("embedding.provider", "none")
    assert embeddings.from_settings() is None
