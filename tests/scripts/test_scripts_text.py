"""run_glue.py and run_clm.py, end to end."""

import csv
import dataclasses
import importlib
import io
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from conformance import tiny
from datasets import ClassLabel, Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding, pipeline

pytestmark = [pytest.mark.newest, pytest.mark.slow]

FILES = Path(__file__).parent / "files"
TEXTS = ["NA", "null", "007", "1.50", 'she said "no", twice', "café\nau lait", *("so " * n + "good" for n in range(10))]
ROWS = [{"text": text, "label": number % 2} for number, text in enumerate(TEXTS)]
PAIRS = [{"sentence1": a, "sentence2": b, "label": len(a) % 2} for a, b in zip(TEXTS, TEXTS[::-1], strict=True)]


def as_csv(rows, header=None, **dialect):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n", **dialect).writerows([header or rows[0], *(row.values() for row in rows)])
    return file.getvalue()


CSV, JSONL = as_csv(ROWS), "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED_AS = {
    "plain.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "blank-lines.csv": "\n" + CSV.replace("good,0\n", "good,0\n\n,\n") + "\n\n",
    "header.CSV": as_csv(ROWS, ["Text", "LABEL "]),
    "spaced.csv": "id, text, label\n" + "".join(f"7, {as_csv([row]).partition(chr(10))[2]}" for row in ROWS),
    "tabs.tsv": as_csv(ROWS, delimiter="\t"),
    "windows.jsonl": "\ufeff" + JSONL.replace("\\n", "\\r\\n").replace("\n", "\r\n\r\n"),
}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, save, tiny_sizes):
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**tiny_sizes))
    return save(tmp_path_factory.mktemp("bert"), model, AutoTokenizer.from_pretrained("google-bert/bert-base-uncased"))


@pytest.fixture(scope="module")
def writer(tmp_path_factory, save):
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=32))
    return save(tmp_path_factory.mktemp("gpt2"), model, AutoTokenizer.from_pretrained("openai-community/gpt2"))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def glue(classifier, tmp_path_factory, run):
    return lambda **options: run("run_glue", classifier, tmp_path_factory.mktemp("out"), **options)


@pytest.fixture
def clm(writer, tmp_path_factory, run):
    return lambda **options: run("run_clm", writer, tmp_path_factory.mktemp("out"), **{"block_size": 8, **options})


@pytest.mark.parametrize("padded", [False, True])
def test_pairs_train_as_with_stock_preprocessing(
    glue, classifier, bert, tmp_path, capsys, padded, stock_losses, write_lines
):
    file = write_lines(tmp_path / "pairs.jsonl", PAIRS)
    result = glue(train_file=file, validation_file=file, max_seq_length=14, pad_to_max_length=padded)
    assert "token_type_ids" in capsys.readouterr().out

    options = {"truncation": True, "max_length": 14, "padding": "max_length" if padded else False}
    stock = Dataset.from_list(PAIRS).map(lambda row: bert(row["sentence1"], row["sentence2"], **options))
    model = AutoModelForSequenceClassification.from_pretrained(classifier)
    assert result.losses == stock_losses(model, stock, DataCollatorWithPadding(bert), tmp_path)

    classify = pipeline("text-classification", result.folder)
    guesses = classify([{"text": row["sentence1"], "text_pair": row["sentence2"]} for row in PAIRS], **options)
    right = [guess["label"] == str(row["label"]) for guess, row in zip(guesses, PAIRS, strict=True)]
    assert result.metrics["eval_accuracy"] == sum(right) / len(right)


def test_scores_train_as_with_stock_preprocessing(glue, classifier, bert, write, tmp_path, stock_losses):
    rows = [{"text": text, "label": number / 10} for number, text in enumerate(TEXTS)]
    file = write("scores.csv", as_csv(rows))
    result = glue(train_file=file, validation_file=file)

    transformers.set_seed(42)  # for the new head
    model = AutoModelForSequenceClassification.from_pretrained(classifier, num_labels=1, ignore_mismatched_sizes=True)
    stock = Dataset.from_list(rows).map(lambda row: bert(row["text"]))
    assert result.losses == stock_losses(model, stock, DataCollatorWithPadding(bert), tmp_path)
    assert abs(result.metrics["eval_pearson"]) <= 1 and abs(result.metrics["eval_spearmanr"]) <= 1
    assert len(pipeline("text-classification", result.folder)("so good", top_k=None)) == 1


def test_a_task_is_a_configuration_of_the_dataset(glue, tmp_path, steps):
    rows = [{"premise": text, "hypothesis": "so", "label": n % 3, "idx": n} for n, text in enumerate(TEXTS)]
    names = ["entailment", "neutral", "contradiction"]
    Dataset.from_list(rows).cast_column("label", ClassLabel(names=names)).to_parquet(tmp_path / "glue" / "a.parquet")
    splits = "".join(f"  - split: {split}\n    path: a.parquet\n" for split in ("train", "validation_matched"))
    (tmp_path / "glue" / "README.md").write_text(f"---\nconfigs:\n- config_name: mnli\n  data_files:\n{splits}---\n")
    result = glue(dataset_name=tmp_path / "glue", task_name="MNLI", max_train_samples=4, max_eval_samples=99)
    assert result.metrics["epoch"] == steps
    assert transformers.AutoConfig.from_pretrained(result.folder).id2label == dict(enumerate(names))


def test_a_model_keeps_its_numbering_of_classes(classifier, bert, tmp_path, run, save, write_lines):
    names = {0: "POSITIVE", 1: "NEGATIVE"}
    model = save(
        tmp_path / "tuned", AutoModelForSequenceClassification.from_pretrained(classifier, id2label=names), bert
    )
    guesses = pipeline("text-classification", model)(TEXTS)
    rows = [{"text": text, "label": guess["label"].lower()} for text, guess in zip(TEXTS, guesses, strict=True)]
    file = write_lines(tmp_path / "rows.jsonl", rows)
    assert run("run_glue", model, tmp_path / "out", validation_file=file, do_train=False).metrics["eval_accuracy"] == 1


def test_classification_is_the_same_however_the_file_was_saved(glue, write):
    expected = glue(train_file=write("plain.jsonl", JSONL))
    spelled = [{"id": n, "review": row["text"], "stars": f" {row['label']}.0"} for n, row in enumerate(ROWS)]
    cases = [{"train_file": write(name, content)} for name, content in SAVED_AS.items()]
    cases.append({"train_file": write("own.csv", as_csv(spelled, delimiter=";")), "delimiter": ";"})
    cases[-1]["label_column_name"] = "stars"
    header = CSV.splitlines()[0]
    tables = {
        "semicolons.csv": as_csv(ROWS, delimiter=";"),
        "title.csv": f"Film reviews, spring export\n\n{CSV}",
        "joined.csv": f"{as_csv(ROWS[:3])}\ufeff{header}\n{as_csv(ROWS[3:]).partition(chr(10))[2]}",
    }
    cases += [{"train_file": write(name, content)} for name, content in tables.items()]
    for case in cases:
        assert glue(**case)[1:] == expected[1:], case


@pytest.mark.parametrize(
    ("name", "clean"),
    [
        ("repeated-header.csv", "Fine,pos\nDull,neg\nGreat,pos\nPoor,neg\n"),
        ("semicolons.csv", '"Slow, but fine.",1\nDull,0\nGreat,1\nPoor,0\n'),
        ("title-row.csv", "Fine,1\nDull,0\nGreat,1\nPoor,0\n"),
    ],
)
def test_a_sample_trains_as_its_clean_twin(glue, write, name, clean):
    assert glue(train_file=FILES / name)[1:] == glue(train_file=write("clean.csv", f"text,label\n{clean}"))[1:]


@pytest.mark.parametrize(
    ("name", "message"), [("open-quote.tsv", "line 2 .* over several rows"), ("key-case.jsonl", r"\['text', 'Text'\]")]
)
def test_an_ambiguous_sample_is_explained(glue, clm, name, message, usage_error):
    for train in (glue, clm):
        with pytest.raises(usage_error, match=message):
            train(train_file=FILES / name)


@pytest.mark.parametrize("streaming", [False, True])
def test_quotes_in_an_unquoted_table_are_text(streaming, monkeypatch):
    monkeypatch.syspath_prepend(FILES.parents[2] / "scripts")
    args = SimpleNamespace(train_file=str(FILES / "unquoted.tsv"), validation_file=None, delimiter=None)
    rows = importlib.import_module("text_files").load(args, ["sentence1"], streaming)["train"]
    assert [row["sentence1"] for row in rows] == [
        '" We are ready , " she said .',
        '" It rained all day .',
        "Prices rose .",
    ]


@pytest.mark.parametrize("streaming", [False, True])
def test_language_modelling_is_the_same_however_the_file_was_saved(clm, write, streaming, steps):
    def result(name, content, **options):
        return clm(train_file=write(name, content), do_eval=False, streaming=streaming, **options).losses

    expected = result("plain.jsonl", JSONL)
    assert len(expected) == steps
    for name in ("windows.csv", "blank-lines.csv", "windows.jsonl"):
        assert result(name, SAVED_AS[name]) == expected, name
    assert result("own.jsonl", JSONL.replace('"text"', '"body"'), text_column_name="body") == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text;stars\na;0\nb;1\n", "If ';' separates cells"),
        ("a.tsv", 'text\tlabel\n"No, he said.\t0\nFine.\t1\nThe end."\t0\nGood.\t1\n', "line 2 .* over several rows"),
        ("a.csv", 'text,label\n"No.,0\nFine.,1\nThe end.",0\nGood.,1\n', "runs over several rows"),
        ("a.csv", 'label,text\n1,ok\n0,"open\n1,nice\n0,a 12" disc\n', "line 3 .* not enclose a whole cell"),
        ("a.jsonl", '{"text": "a", "label": 0}\n{"Text": "b", "label": 1}\n', r"\['text', 'Text'\]"),
        ("a.csv", "text,label\na,0\nb,1\nc,1\nTotal,2\n", "looks like totals"),
        ("a.csv", "text,label\na,0\nb,1\nc,1\n,2\n", "looks like totals"),
        ("a.csv", "text,stars\na,0\nb,1\n", r"\['text', 'stars'\].*--label_column_name"),
        ("a.csv", "title,body,label\na,b,0\nb,c,1\n", "--text_column_names"),
        ("a.csv", "text,label\na,0\nb,\n", "Row 1 of the train data has no label"),
        ("a.csv", "text,label\na,0\nb,NA\n", r"\['NA'\] are not"),
        ("a.csv", 'text,label\na,"0,5"\nb,"1,5"\n', r"\['0,5', '1,5'\] are not"),
        ("a.csv", "text,label\na,yes\nb,Yes\n", "look alike"),
        ("a.csv", "text,label\na,s\u00ed\nb,si\u0301\nc,no\n", "look alike"),
        ("a.csv", "text,label\n", "it has no rows"),
        ("a.csv", "text,label\n,0\n,1\n", "'text' of the train data is empty"),
        ("a.jsonl", '{"text": "a", "label": 0}\n{"label": 1}\n', "Row 1 of the train data has no 'text'"),
        ("a.csv", "text,label\na,yes\nb,yes\n", "nothing to learn"),
        ("a.csv", "text,label\na,0\nwell, no,1\n", "Expected 2 fields in line 3"),
        ("a.csv", "text,label\nwell, no,1\na,0\n", "quotes around cells"),
        ("a.csv", "text,label\ncafé,0\n".encode("cp1252"), "must be UTF-8"),
        ("a.jsonl", '{"text": "a", "label": 0}\n{"text": "b", \n', "JSON parse error"),
        ("a.jsonl", '{"text": "a", "label": [0, 1]}\n', "needs one label"),
        ("a.xlsx", "", "must end in one of"),
    ],
)
def test_a_faulty_file_is_explained(glue, write, name, content, message, usage_error):
    with pytest.raises(usage_error, match=message):
        glue(train_file=write(name, content))


@pytest.mark.parametrize("append_eos", [False, True])
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "BloomForCausalLM"])
def test_language_modelling_drops_no_token(
    gpt2, write, tmp_path, monkeypatch, name, append_eos, load_script, run, save
):
    trainers = []
    monkeypatch.setattr(load_script("common"), "run", lambda trainer, _: trainers.append(trainer))
    model = save(tmp_path / "model", tiny.model(name, gpt2), gpt2)
    run(
        "run_clm",
        model,
        tmp_path,
        train_file=write("a.jsonl", JSONL),
        do_eval=False,
        block_size=8,
        append_eos=append_eos,
    )
    expected = [id for text in TEXTS for id in gpt2(text + gpt2.eos_token * append_eos).input_ids]
    assert sorted(torch.cat(list(trainers[0].train_dataset["input_ids"])).tolist()) == sorted(expected)
    assert trainers[0].train().training_loss > 0


@pytest.mark.parametrize("streaming", [False, True])
def test_perplexity_is_that_of_the_saved_model(clm, write, gpt2, streaming):
    lines = [f"Line {number} of a short story.\n" for number in range(40)]
    file = write("story.txt", "\ufeff" + "".join(lines).replace("\n", "\r\n"))
    result = clm(train_file=file, validation_file=file, streaming=streaming, max_eval_samples=6)

    generate = pipeline("text-generation", result.folder)
    assert generate("Line", max_new_tokens=2)[0]["generated_text"].startswith("Line")
    blocks = torch.tensor([token for line in lines for token in gpt2(line).input_ids][:48]).reshape(6, 8)
    expected = math.exp(generate.model(blocks, labels=blocks).loss.item())
    assert result.metrics["eval_perplexity"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"streaming": True, "max_steps": -1}, "needs --max_steps"),
        ({"streaming": True}, "cannot be held out"),
        ({"do_train": False, "do_eval": False}, "nothing to do"),
        ({"do_predict": True}, "not supported"),
    ],
)
def test_flags_that_cannot_work_are_explained(clm, write, options, message, usage_error):
    with pytest.raises(usage_error, match=message):
        clm(train_file=write("a.jsonl", JSONL), **options)


def test_command_line_with_workers(glue, classifier, write, tmp_path, flags, scripts_folder):
    file = write("a.csv", CSV)
    options = flags(classifier, tmp_path / "out", train_file=file, preprocessing_num_workers=2, overwrite_cache=True)
    subprocess.run([sys.executable, scripts_folder / "run_glue.py", *options], check=True, cwd=tmp_path)
    loss = json.loads((tmp_path / "out" / "eval_results.json").read_text())["eval_loss"]
    assert loss == pytest.approx(glue(train_file=file).metrics["eval_loss"])


def test_a_refusal_exits_without_a_traceback(classifier, tmp_path, flags, load_script):
    with pytest.raises(SystemExit, match="error: There is no data"):
        load_script("common").launch(lambda: load_script("run_glue").main(flags(classifier, tmp_path)))


def test_a_second_run_reuses_the_cache_unless_told_not_to(clm, write, monkeypatch, load_script):
    file, used, module = write("a.csv", CSV), [], load_script("run_clm")
    process = module.map_with_processor

    def record(*args, **options):
        data = process(*args, **options)
        used.append(
            [(entry["filename"], os.stat(entry["filename"]).st_mtime_ns) for entry in data["train"].cache_files]
        )
        return data

    monkeypatch.setattr(module, "map_with_processor", record)
    for overwrite in (False, False, True):
        clm(train_file=file, do_eval=False, max_steps=1, overwrite_cache=overwrite)
    assert used[0] == used[1] != used[2]


def test_the_manual_lists_every_flag(load_script, scripts_folder):
    manual = (scripts_folder.parent / "docs" / "scripts.md").read_text(encoding="utf-8")
    table = "".join(line for line in manual.partition("## Flags")[2].splitlines() if line.startswith("|"))
    own = {
        field.name
        for file in scripts_folder.glob("run_*.py")
        for field in dataclasses.fields(load_script(file.stem).Arguments)
    }
    assert set(re.findall(r"--(\w+)", table)) == own
