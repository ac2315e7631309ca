"""The README's Python example, with a tiny model in the place of the download."""

import re
from pathlib import Path

import torch
from daemons import ROOT, Daemon
from models import VOCABULARY, save_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, pipeline


def save_tokenizer(folder, words):
    words = ["<pad>", "<unknown>", *words]
    words += [f"word{i}" for i in range(len(words), VOCABULARY)]
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unknown>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>")
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)


def test_example_prints_what_plain_transformers_writes(tmp_path, monkeypatch, capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    name = re.search(r'name = "(.*)"', example)[1]
    question = re.search(r'"content": "(.*?)"', example)[1]

    monkeypatch.chdir(tmp_path)  # a folder of that name is found before the Hub is asked
    plain = save_model(Path(name), "granitemoe", {})
    save_tokenizer(name, question.split())
    with Daemon(name) as daemon:
        torch.manual_seed(0)
        exec(example.replace("http://127.0.0.1:8080", daemon.url), {})
    printed = capsys.readouterr().out

    chat = pipeline("text-generation", model=plain, tokenizer=name)
    torch.manual_seed(0)
    reply = chat([{"role": "user", "content": question}], max_new_tokens=32)
    written = reply[0]["generated_text"][-1]["content"]
    assert len(set(written.split())) > 1
    assert printed == written + "\n"
