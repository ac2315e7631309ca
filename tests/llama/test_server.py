"""llama-server with the plugin, through the openai client."""

import signal
import string
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager

import openai
import pytest
from harness import MOED, call, free_ports, running, wait_until, wait_until_ready
from programs import LLAMA_BIN, environment

USERS, REPLY_TOKENS = 8, 12


@contextmanager
def llama_server(model, log, *arguments, **settings):
    [port] = free_ports(1)
    command = [LLAMA_BIN / "llama-server", "-ot", "none=CPU", "--model", model, "--port", port]
    with (
        log.open("w") as stderr,
        running(
            *command, "--parallel", USERS, *arguments, env=environment(**settings), stderr=stderr
        ),
    ):
        wait_until(lambda: call(port, "/health").status == 200)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)


def chat(client, user=0):
    """These prompts lead to no near tie between two tokens, which rounding could flip."""
    stream = client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": f"{user} talks " * (user + 1)}],
        max_tokens=REPLY_TOKENS,
        temperature=0,
        stream=True,
    )
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)


def chat_together(client):
    with ThreadPoolExecutor(USERS) as pool:
        return list(pool.map(lambda user: chat(client, user), range(USERS)))


@contextmanager
def daemon(model, port, *arguments):
    with running(MOED, "serve", model, "--port", port, "--threads", 1, *arguments) as process:
        wait_until_ready(port)
        yield process


@pytest.fixture(scope="module")
def replies(model, tmp_path_factory):
    with llama_server(model, tmp_path_factory.mktemp("plain") / "log", plugin=False) as client:
        texts = [chat(client, user) for user in range(USERS)]
    assert len(set(texts)) > 1 and {len(text) for text in texts} == {REPLY_TOKENS}
    return texts


def test_in_process(model, replies, tmp_path):
    with llama_server(model, tmp_path / "log") as client:
        assert chat(client) == replies[0]
        assert chat_together(client) == replies
    assert (tmp_path / "log").read_text().count("moed: took 6 expert tensors") == 1


def test_a_prompt_longer_than_a_batch_and_than_a_body(model, tmp_path):
    """ggml may put a block's output over its input, which later pieces still need."""
    [port] = free_ports(1)
    messages = [{"role": "user", "content": string.ascii_letters * 45}]  # a token for each letter
    one_batch = "--parallel", 1, "--batch-size", 4096, "--ubatch-size", 4096

    def likeliest(**settings):
        with llama_server(model, tmp_path / "log", *one_batch, **settings) as client:
            reply = client.chat.completions.create(
                model="any", messages=messages, max_tokens=1, logprobs=True, top_logprobs=5
            )
        return [token.logprob for token in reply.choices[0].logprobs.content[0].top_logprobs]

    expected = pytest.approx(likeliest(plugin=False), abs=2e-3)
    assert likeliest() == expected
    with daemon(model, port, "--max-body-mb", 1):
        assert likeliest(MOED_URL=f"127.0.0.1:{port}") == expected


def test_rides_out_a_restart(model, replies, tmp_path):
    [port] = free_ports(1)
    settings = {"MOED_URL": f"127.0.0.1:{port}"}
    with ThreadPoolExecutor() as pool, ExitStack() as first_daemon:
        first_daemon.enter_context(daemon(model, port))
        with llama_server(model, tmp_path / "log", **settings) as client:
            assert chat(client) == replies[0]
            first_daemon.close()
            waiting = pool.submit(chat_together, client)
            assert not wait([waiting], timeout=0.5).done
            with daemon(model, port):
                assert waiting.result() == replies


def test_outlives_a_daemon_that_is_away_or_has_other_weights(model, other_model, replies, tmp_path):
    [port], log = free_ports(1), tmp_path / "log"
    with llama_server(model, log, MOED_URL=f"127.0.0.1:{port}", MOED_WAIT=1) as client:
        assert "requests will wait for it" in log.read_text()
        with pytest.raises(openai.APIError):
            chat(client)
        with daemon(model, port):
            assert chat(client) == replies[0]
        with daemon(other_model, port), pytest.raises(openai.APIError):
            chat(client, 1)
        assert "has other weights" in log.read_text()
        with daemon(model, port):
            assert chat(client, 1) == replies[1]


def test_outlives_a_daemon_that_hangs(model, replies, tmp_path):
    [port], log = free_ports(1), tmp_path / "log"
    with (
        daemon(model, port) as process,
        llama_server(model, log, MOED_URL=f"127.0.0.1:{port}", MOED_WAIT=1) as client,
    ):
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(openai.APIError, match="Compute error"):
            chat(client.with_options(timeout=30))
        assert "the daemon does not answer" in log.read_text()
        process.send_signal(signal.SIGCONT)
        assert chat(client) == replies[0]


def test_a_draft_model_stays_in_the_process(model, other_model, replies, tmp_path):
    [port], log = free_ports(1), tmp_path / "log"
    with (
        daemon(model, port),
        llama_server(model, log, "-md", other_model, MOED_URL=f"127.0.0.1:{port}") as client,
    ):
        assert chat(client) == replies[0]
    lines = [line for line in log.read_text().splitlines() if "moed: took" in line]
    assert ["MOED_URL" in line for line in lines] == [True, False]
