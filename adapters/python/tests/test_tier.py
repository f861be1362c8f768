"""The benchmark's second tier, on tiny random models and made-up data."""

import json
import math
import tarfile
from dataclasses import replace

import pytest
import torch
import transformers
from tier import tasks
from tier.__main__ import main
from tier.contest import Row
from tier.data import DataError, labelled_images, next_tokens, read_images, read_sentences
from tier.ledger import Key, Ledger
from tier.methods import Stepper
from tier.sweep import best_setting
from tier.table import tables
from tier.training import Result, Run
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["good", "bad", "film", "plot"]


@pytest.fixture(autouse=True)
def double_precision():
    """Single, in place of the other tests' double: autocast leaves that alone."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tier")
    (folder / "text").write_text("good film bad plot " * 50)
    for split in ("train", "dev"):
        (folder / f"{split}.tsv").write_text("good film\t1\nbad plot bad\t0\n" * 8)
    with tarfile.open(folder / "images", "w:gz") as archive:
        records = torch.randint(100, (10, 3074), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        (folder / "records").write_bytes(records.numpy().tobytes())
        for split in ("train", "test"):
            archive.add(folder / "records", f"cifar-100-binary/{split}.bin")
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"vocab_size": len(WORDS), "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    for name, config in {
        "encoder": transformers.BertConfig(**sizes, intermediate_size=8),
        "lora": transformers.GPT2Config(**sizes),
        "resnet": transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic"),
    }.items():
        transformers.AutoModel.from_config(config).save_pretrained(folder / name)
        transformers.TokenizersBackend(tokenizer_object=words).save_pretrained(folder / name)
    return folder


@pytest.fixture
def tier(folder, tmp_path, monkeypatch, capsys):
    """Runs the command on the six tasks made tiny, and returns its table and the runs in its ledger."""
    body = {"width": 8, "depth": 1, "heads": 2}
    tiny = [
        replace(tasks.GPT, **body, context=4, held_out_tokens=16),
        replace(tasks.ENCODER, checkpoint=str(folder / "encoder")),
        replace(tasks.RESNET, checkpoint=str(folder / "resnet"), side=16),
        replace(tasks.VIT, **body),
        replace(tasks.LORA, checkpoint=str(folder / "lora"), context=4, held_out_tokens=16),
        replace(tasks.DIFFUSION, widths=(8, 8), images=10),
    ]
    monkeypatch.setitem(tasks.SCALES, "cpu", [replace(task, steps=4, batch=2) for task in tiny])
    ledger = tmp_path / "ledger.jsonl"

    def run(*flags):
        data = ["--text", folder / "text", "--sentences", folder, "--images", folder / "images"]
        main([str(flag) for flag in (*data, "--ledger", ledger, *flags)])
        return capsys.readouterr().out, [json.loads(line) for line in ledger.read_text().splitlines()]

    verbosity = transformers.logging.get_verbosity()
    yield run
    transformers.logging.set_verbosity(verbosity)


def test_every_task_trains_under_estune(tier, tmp_path, monkeypatch):
    monkeypatch.setattr("tier.contest.best_setting", lambda _, rate: ("linear", rate))
    table, runs = tier("--methods", "auto,groups", "--logs", tmp_path / "logs")
    assert "| auto | all (6) |" in table and "| auto | held out (2) |" in table and "| groups | all (4) |" in table
    assert all(run["updates"] == 4 and all(run["loss"].values()) for run in runs)
    assert len({(run["task"], run["loss"]["end"]) for run in runs}) == len(runs) == 16
    assert len(list((tmp_path / "logs").iterdir())) == 6


def test_a_rerun_trains_only_estune_until_the_task_or_its_data_changes(tier, tmp_path):
    _, first = tier("--tasks", "gpt")
    _, second = tier("--tasks", "gpt")
    assert [(run["method"], run["loss"]) for run in second[len(first) :]] == [("auto", first[-1]["loss"])]
    (tmp_path / "text").write_text("another text " * 50)
    tier("--tasks", "gpt", "--methods", "", "--text", tmp_path / "text")
    _, runs = tier("--tasks", "gpt", "--methods", "", "--length", "2")
    assert len({run["fingerprint"] for run in runs}) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tasks bert", "no task bert"),
        ("--methods adam", "no method adam"),
        ("--tasks lora --skip-held-out", "leaves no task"),
        ("--length 0.1", "no steps"),
        ("--seeds 0", "at least 1"),
        ("--device abacus", "--device"),
        ("--images missing", "missing"),
        ("--tasks vit --images {folder}/text", "not an archive"),
        ("--tasks gpt --text {folder}/../empty", "has 0 tokens"),
        ("--tasks lora --text {folder}/../empty", "has 0 tokens"),
    ],
)
def test_it_says_what_is_wrong_before_it_trains(tier, folder, tmp_path, capsys, flags, message):
    (folder.parent / "empty").touch()
    with pytest.raises(SystemExit):
        tier(*(flag.format(folder=folder) for flag in flags.split()))
    assert message in capsys.readouterr().err
    assert not any(path.read_text() for path in tmp_path.glob("ledger.jsonl"))


@pytest.mark.parametrize("first_rate", [2**-10, 2**-6, 2**-1])
@pytest.mark.parametrize(("cosine_cost", "decay"), [(0.1, "linear"), (-0.1, "cosine")])
def test_the_sweep_ends_on_a_rate_that_beats_both_neighbours(first_rate, cosine_cost, decay):
    tried = []

    def loss(decay, rate):
        tried.append((decay, rate))
        return math.inf if rate > 2**-4 else abs(math.log2(rate) + 6) + cosine_cost * (decay == "cosine")

    assert best_setting(loss, first_rate) == (decay, 2**-6)
    assert {("linear", 2**-7), ("linear", 2**-5)} < set(tried) and len(set(tried)) == len(tried)


def result(loss, accuracy=0.5):
    return Result({"quarter": 8, "half": 6, "end": loss}, accuracy, updates=4, seconds=1, cpu_seconds=1)


def test_the_table_has_ratios_of_means_over_seeds():
    def row(task, *runs):
        return Row(task, "linear", 0.25, [result(1), result(3)], {"auto": list(runs)})

    rows = [row(tasks.GPT, result(1), result(2)), row(tasks.VIT, result(2.2, 0.4)), row(tasks.ENCODER, result(3, 0.6))]
    assert "| gpt | auto | 1.5 | 50.0% | 4.000 | 3.000 | 0.750 | 4 | 1 |" in tables(rows)
    assert "| auto | all (3) | 1.100 | 1.500 | 0.200 | +0.0, -10.0 |" in tables(rows)
    assert "| auto | all (1) | inf | inf | inf |" in tables([row(tasks.GPT, result(1), result(None))])


def test_a_line_that_was_cut_costs_only_its_own_run(tmp_path):
    ledger, keys = Ledger(tmp_path / "ledger"), [Key("gpt", "0", "linear", 0.5, seed) for seed in range(3)]
    ledger.add(keys[0], result(1))
    ledger.add(keys[1], result(2))
    ledger.path.write_bytes(ledger.path.read_bytes()[:-9])
    Ledger(ledger.path).add(keys[2], result(3))
    assert [ledger.find(key) for key in keys] == [result(1), None, result(3)]


def test_training_windows_never_reach_the_held_out_text():
    data = next_tokens(torch.arange(100), context=4, batch=1000, held_out_tokens=16)
    inputs, targets = next(data.batches(torch.Generator().manual_seed(0)))
    assert torch.equal(targets, inputs + 1) and (inputs.min(), targets.max()) == (0, 89)
    assert data.held_out[0][0].min() == 90


def test_a_picture_keeps_its_label_and_is_at_most_mirrored_without_a_shift(folder):
    images, labels = read_images(folder / "images", "train", 10)
    assert labels.tolist() == list((folder / "records").read_bytes()[1::3074])
    for image, label in zip(
        *next(labelled_images(folder / "images", 10, 10, 0).batches(torch.Generator())), strict=True
    ):
        assert any(torch.equal(image, own) or torch.equal(image, own.flip(2)) for own in images[labels == label])


def test_sentences_are_read_as_windows_saves_them_and_a_header_is_refused_by_its_line(tmp_path):
    (path := tmp_path / "train.tsv").write_bytes("\ufeffcliché\t0\r\n\r\nfine\t1".encode())
    sentences, labels = read_sentences(path)
    assert (sentences, labels.tolist()) == (["cliché", "fine"], [0, 1])
    path.write_text("sentence\tlabel\nfine\t1\n")
    with pytest.raises(DataError, match="line 1"):
        read_sentences(path)


def test_a_step_that_leaves_the_weights_alone_is_no_update(folder):
    def every_other_step(_, model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return Stepper(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step % 2))

    task = replace(tasks.GPT, steps=8, batch=1, context=2, width=8, depth=1, held_out_tokens=2)
    assert Run(task, task.data(folder / "text"), 0, torch.device("cpu")).train(every_other_step).updates == 4


def test_the_gpt_cannot_see_what_it_predicts():
    model = replace(tasks.GPT, context=4, width=8, depth=1).model()
    first, second = model(torch.tensor([[1, 2, 3, 4], [1, 2, 9, 4]]))
    assert torch.allclose(first[:2], second[:2], atol=1e-7) and not torch.allclose(first[3], second[3], atol=1e-7)
