import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def no_storage_switch(monkeypatch):
    monkeypatch.delenv("ATTNBENCH_KV_CACHE_TYPE", raising=False)
    monkeypatch.delenv("ATTNBENCH_KV_CACHE", raising=False)
