"""run_sft.py, end to end."""

import pytest
import transformers
from conformance import cases, templates, tiny
from helpers import picture, texts
from scripts_support import STEPS, UsageError, run, save, write_lines

pytestmark = [pytest.mark.newest, pytest.mark.slow]

PAIRS = list(zip(texts(12, longest=5), texts(12, 1, longest=9), strict=True))
ROWS = [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in PAIRS]


@pytest.fixture
def sft(smollm, tmp_path):
    model = save(tmp_path / "model", tiny.model("LlamaForCausalLM", smollm), smollm)

    def train(rows=ROWS, **options):
        file = write_lines(tmp_path / "rows.jsonl", rows)
        return run("run_sft", model, tmp_path / "out", train_file=file, validation_file=file, **options)

    return train


def test_every_way_of_batching_has_one_loss(sft):
    options = {"do_train": False, "per_device_eval_batch_size": 12}
    expected = sft(**options).metrics["eval_loss"]
    for way in ({"packing": True, "max_length": 200}, {"padding_free": True}, {"streaming": True, "packing": True}):
        assert sft(**options, **way).metrics["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_alpaca_trains_as_the_same_messages_and_the_result_chats(sft):
    result = sft([{"instruction": a, "input": "", "output": b, "score": 0.5} for a, b in PAIRS])
    assert len(result.losses) == STEPS
    assert result.losses == sft().losses
    answer = transformers.pipeline("text-generation", result.folder)(ROWS[0]["messages"][:1], max_new_tokens=2)
    assert answer[0]["generated_text"][-1]["role"] == "assistant"


@pytest.mark.filterwarnings("ignore:Skipped")
def test_rows_that_are_cut_before_their_answer(sft):
    with pytest.raises(UsageError, match=r"truncation left.*--skip_bad_rows"):
        sft(max_length=36)
    assert len(sft(max_length=36, skip_bad_rows=True).losses) == STEPS


def test_pictures(tmp_path):
    case = cases.CASES["Llava"]
    processor = case.processor()
    model = save(tmp_path / "model", case.model(processor), processor)
    losses = []
    for seed in (0, 1):
        picture(40, 40, seed).save(tmp_path / "a.png")
        file = write_lines(tmp_path / "rows.jsonl", [{**row, "images": [str(tmp_path / "a.png")]} for row in ROWS])
        template = templates.FOLDER / "llava_next.jinja"
        losses.append(run("run_sft", model, tmp_path / "out", train_file=file, chat_template_file=template).losses)
    assert len(losses[0]) == STEPS
    assert losses[0] != losses[1]
