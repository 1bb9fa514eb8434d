"""`attnbench serve`, started as a user would and called through the official client."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from attnbench import InputError
from attnbench_suites._commands.serve import serve

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

BLOCKS = 4096
MAIN = [sys.executable, "-c", "from attnbench._cli.main import main; main()"]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, of this route
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def port():
    options = ["--device", "cpu", "--port", "0", "--blocks", str(BLOCKS), "--slots", "2"]
    environment = os.environ | {"ATTNBENCH_NATIVE": "0"}
    with subprocess.Popen(
        [*MAIN, "serve", *options], stderr=subprocess.PIPE, text=True, env=environment
    ) as server:
        try:
            lines = (re.search(r"http://127\.0\.0\.1:(\d+)", line) for line in server.stderr)
            yield int(next(filter(None, lines))[1])
        finally:
            server.terminate()
        assert "Traceback" not in server.stderr.read()


@pytest.fixture(scope="module")
def complete(port):
    url = f"http://127.0.0.1:{port}/v1"
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct) as client:
        (model,) = client.models.list()
        yield lambda prompt, **options: client.completions.create(
            model=model.id, prompt=prompt, **options
        )


def request(port, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET" if body is None else "POST", path, body)
    return connection


def metrics(port):
    page = request(port, "/metrics").getresponse().read().decode()
    samples = (line.split() for line in page.splitlines() if not line.startswith("#"))
    return {name.removeprefix("attnbench_"): float(value) for name, value in samples}


def wait_for(port, name, value):
    for _ in range(1000):
        if metrics(port)[name] == value:
            return
        time.sleep(0.02)
    pytest.fail(f"{name} never became {value}: {metrics(port)}")


def test_a_chat_client_is_told_which_route_there_is(port):
    response = request(port, "/v1/chat/completions", "{}").getresponse()
    assert response.status == 404
    assert "/v1/completions" in json.load(response)["error"]["message"]


def test_a_stream_arrives_whole_with_the_ids_of_generate(port, complete, generated_ids):
    assert request(port, "/health").getresponse().status == 200
    prompt, fallback = list(range(600)), 'attention_calls_total{path="paged.fallback"}'
    before = metrics(port).get(fallback, 0)
    *chunks, last = complete(
        prompt, max_tokens=9, stream=True, stream_options={"include_usage": True}, extra_body=IDS
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert [i for choice in choices for i in choice.token_ids] == generated_ids(prompt, 9)
    assert [choice.finish_reason for choice in choices] == [None] * 8 + ["length"]
    assert choices[0].prompt_token_ids == prompt
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (600, 9)
    after = metrics(port)
    assert after[fallback] - before == 9 * 2  # steps, layers
    assert 'attention_calls_total{path="paged.cpu"}' not in after
    assert after["blocks_in_use"] == after["plan_builds_total"] == 0


def test_a_whole_answer_ends_at_a_stop_id(complete, generated_ids):
    ids = generated_ids(list(b"Hello"), 8)
    (choice,) = complete(["Hello"], extra_body=IDS | {"stop_token_ids": [ids[4]]}).choices
    assert (choice.token_ids, choice.finish_reason) == (ids[:5], "stop")
    assert choice.text.split() == [str(i) for i in ids[:5]]


def test_more_requests_than_slots_each_get_their_own_ids(complete, generated_ids):
    prompts = [[n] * (30 * n) for n in range(1, 6)]
    with ThreadPoolExecutor(5) as pool:
        answers = list(pool.map(lambda p: complete(p, max_tokens=12, extra_body=IDS), prompts))
    assert [a.choices[0].token_ids for a in answers] == [generated_ids(p, 12) for p in prompts]


def test_a_request_over_the_budget_is_refused(complete):
    with pytest.raises(openai.BadRequestError, match=f"need {BLOCKS + 1} blocks") as refusal:
        complete([1, 2], max_tokens=BLOCKS * 16)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [True, False])
def test_a_dropped_client_frees_its_blocks_for_one_that_waits(port, stream):
    body = {"prompt": [1], "max_tokens": BLOCKS * 16, "stream": stream}
    greedy = request(port, "/v1/completions", json.dumps(body))
    wait_for(port, "blocks_in_use", BLOCKS)
    patient = request(port, "/v1/completions", json.dumps({"prompt": [1], "max_tokens": 2}))
    wait_for(port, "requests_waiting", 1)
    greedy.close()
    assert json.load(patient.getresponse())["usage"]["completion_tokens"] == 2
    assert metrics(port)["blocks_in_use"] == 0


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("{", 400, "Invalid JSON"),
        ("[]", 400, "the body"),
        ("{}", 400, "prompt must be"),
        ('{"prompt": ["a", "b"]}', 400, "prompt must be one"),
        ('{"prompt": []}', 400, "prompt is empty"),
        ('{"prompt": [5, 1024]}', 400, "1024 is outside the vocabulary"),
        ('{"prompt": [-1]}', 400, "-1 is outside the vocabulary"),
        ('{"prompt": "a", "max_tokens": 0}', 400, "max_tokens"),
        ('{"prompt": "a", "temperature": 0.7}', 400, "temperature is not supported"),
        ('{"prompt": "a", "stop": ["."]}', 400, "stop is not supported"),
        pytest.param(" " * (BLOCKS * 512 + 2**16 + 1), 413, "send a shorter prompt", id="huge"),
    ],
)
def test_a_bad_request_is_told_its_cause(port, body, status, cause):
    response = request(port, "/v1/completions", body).getresponse()
    assert response.status == status
    assert cause in json.load(response)["error"]["message"]


def test_a_taken_port_is_a_usage_error(port):
    with pytest.raises(InputError, match="choose another --host or --port"):
        serve(port=port)
