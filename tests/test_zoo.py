import httpx2
import huggingface_hub
import pytest

from surgseg.zoo import locate_model


def mock_denying_proxy(monkeypatch, cached_directory):
    def download_snapshot(*args, local_files_only=False, **kwargs):
        if not local_files_only:
            raise httpx2.ProxyError("403 Forbidden")
        if cached_directory is None:
            raise huggingface_hub.errors.LocalEntryNotFoundError("not cached")
        return str(cached_directory)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)


def test_proxy_refusal_falls_back_to_hub_cache(monkeypatch, tmp_path):
    mock_denying_proxy(monkeypatch, tmp_path)
    assert locate_model("hf-hub:lab/model") == tmp_path


def test_proxy_refusal_without_cache_names_cause(monkeypatch):
    mock_denying_proxy(monkeypatch, None)
    with pytest.raises(ConnectionError, match=r"hf-hub:lab/model is not cached.*403 Forbidden"):
        locate_model("hf-hub:lab/model")
