import csv
import gzip
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import GPT2Config, GPT2Model, PreTrainedTokenizerFast

from bench.studies import tokens
from bench.studies.paper import width
from examples import coloured_text, imdb_gpt2

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_digits_runs_by_path_from_any_folder(tmp_path):
    command = [sys.executable, EXAMPLES / "digits.py"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}  # on a busy machine, threads wait for each other
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
    assert "on its side" in (tmp_path / "demo.html").read_text()
    novelty, softmax = map(float, re.search(r"side +[\d.]+ +(\S+) +(\S+)", done.stdout).groups())
    assert novelty > 0.95 and softmax < 0.7


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random GPT-2, and reviews whose last word gives the label four times in five."""
    folder, chance = tmp_path_factory.mktemp("tiny"), random.Random(0)
    rows = []
    for i in range(120):
        words = chance.choices(["the", "film", "plot", "was", "<br />"], k=chance.randint(2, 14))
        verdict = ("bad", "good")[(i + (i % 5 == 0)) % 2]
        rows.append((" ".join([*words, verdict]), i % 2, "train" if i < 80 else "test"))
    with gzip.open(folder / "reviews.csv.gz", "wt", newline="") as file:
        csv.writer(file).writerows([("text", "label", "split"), *rows])
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator([row[0] for row in rows], show_progress=False, special_tokens=["#"])
    pieces.save(str(folder / "tokenizer.json"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token="#"
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 128}
    config = GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **shape)
    GPT2Model(config).save_pretrained(folder)
    return folder


def test_imdb_reports_both_posteriors(tiny, tmp_path, capsys):
    output = tmp_path / "results.json"
    sizes = "--train 80 --test 40 --full-train 10 --full-test 22 --tokens 12 --device cpu".split()
    imdb_gpt2.main([f"{tiny}/reviews.csv.gz", f"--model={tiny}", f"--json={output}", *sizes])
    last, last_on_few, full = json.loads(output.read_text())["posteriors"]
    assert [(row["train"], row["test"]) for row in (last, full)] == [(80, 40), (10, 22)]
    assert last["accuracy"] > 0.7
    assert full["accuracy"] == last_on_few["accuracy"]
    assert "full network" in capsys.readouterr().out


def test_generated_text_is_coloured_and_stays_text(tiny, tmp_path, capsys):
    (tmp_path / "a.txt").write_text(
        "the film was good\r\n\r\nthe plot was bad\r\n" * 8, "utf-8-sig"
    )
    prompt = "the é\033[2J"
    coloured_text.main([f"{tmp_path}/a.txt", prompt, f"--model={tiny}", "--new-tokens=4"])
    line = capsys.readouterr().out.splitlines()[1]
    shades = [int(shade) for shade in re.findall(r"\033\[30;48;2;255;(\d+);", line)]
    assert set(shades[:-4]) == {255} and min(shades[-4:]) < 255
    assert "the é\\x1b[2J" in re.sub(r"\033\[[\d;]+m", "", line)


def test_the_study_of_tokens_runs(tiny, tmp_path):
    output = tmp_path / "tokens.json"
    tokens.main([f"{tiny}/reviews.csv.gz", f"--model={tiny}", "--cases=lora", f"--output={output}"])
    record = json.loads(output.read_text())["lora"]
    assert record["fit_passes"] > 1 and record["auroc"]["wrong tokens"]["log_prob"] > 0.5
    assert set(record["auroc"]) == {"wrong tokens", "manual", "code", "shuffled"}
    assert "novelty" in record["auroc"]["code"]


def test_the_papers_imdb_row_runs_from_a_kept_head(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(width.WIDTHS, "imdb", 512)
    (tmp_path / "imdb.csv.gz").write_bytes((tiny / "reviews.csv.gz").read_bytes())
    output = tmp_path / "width.json"
    for side in width.SIDES:
        options = f"--sets=imdb --train=8 --sides={side} --model={tiny} --output={output}"
        width.main([str(tmp_path), f"--cache={tmp_path}", *options.split()])
        monkeypatch.setattr(imdb_gpt2, "train_head", None)
    exact, sketched = json.loads(output.read_text())["sets"]["imdb"]["methods"].values()
    assert exact["accuracy"] == sketched["accuracy"] > 0.7 and sketched["width"] == 512


def test_imdb_scores_variance_and_confidence_apart():
    logits = torch.tensor([[2.0, 0], [0, 0.1], [0, 1.0]])
    spread = torch.tensor([[1.0, 0], [0, 0.01], [0, 0.02]])
    prediction = SimpleNamespace(softmax_variance=spread, variance=spread[[2, 0, 1]])
    found = imdb_gpt2.score(logits, prediction, torch.tensor([1, 1, 1]))
    assert found["accuracy"] == pytest.approx(2 / 3)
    assert (found["varroc_id"], found["logit_varroc_id"], found["max_softmax_auroc"]) == (1, 0.5, 0)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.csv", None, "No such file"),
        ("plain.csv.gz", "text,label,split\n", "Not a gzipped file"),
        ("columns.csv", "review,label\n", "no column named split or text"),
        ("labels.csv", "text,label,split\nfine,positive,train\n", "line 2 needs"),
        ("short.csv", "text,label,split\nfine,1,train\n", "the file has 1 train reviews"),
    ],
)
def test_imdb_explains_a_bad_file(name, content, message, tmp_path, capsys):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(SystemExit):
        imdb_gpt2.main([str(tmp_path / name)])
    assert message in capsys.readouterr().err
