"""run_sft.py, end to end."""

import pytest
import transformers
from conformance import cases, templates, tiny

pytestmark = [pytest.mark.newest, pytest.mark.slow]


@pytest.fixture
def pairs(texts):
    return list(zip(texts(12, longest=5), texts(12, 1, longest=9), strict=True))


@pytest.fixture
def chats(pairs):
    return [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in pairs]


@pytest.fixture
def sft(smollm, tmp_path, chats, run, save, write_lines):
    model = save(tmp_path / "model", tiny.model("LlamaForCausalLM", smollm), smollm)

    def train(rows=chats, **options):
        file = write_lines(tmp_path / "rows.jsonl", rows)
        return run("run_sft", model, tmp_path / "out", train_file=file, validation_file=file, **options)

    return train


def test_every_way_of_batching_has_one_loss(sft):
    options = {"do_train": False, "per_device_eval_batch_size": 12}
    expected = sft(**options).metrics["eval_loss"]
    packed = [{"packing": True, "max_length": 200}, {"streaming": True, "packing": True}, {"share_prefixes": True}]
    for way in (*packed, {"padding_free": True}):
        assert sft(**options, **way).metrics["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_alpaca_trains_as_the_same_messages_and_the_result_chats(sft, chats, pairs, steps):
    result = sft([{"instruction": a, "input": "", "output": b, "score": 0.5} for a, b in pairs])
    assert len(result.losses) == steps
    assert result.losses == sft().losses
    answer = transformers.pipeline("text-generation", result.folder)(chats[0]["messages"][:1], max_new_tokens=2)
    assert answer[0]["generated_text"][-1]["role"] == "assistant"


@pytest.mark.filterwarnings("ignore:Skipped")
def test_rows_that_are_cut_before_their_answer(sft, steps, usage_error):
    with pytest.raises(usage_error, match=r"truncation left.*--skip_bad_rows"):
        sft(max_length=36)
    assert len(sft(max_length=36, skip_bad_rows=True).losses) == steps


def test_images(tmp_path, chats, make_image, run, save, steps, write_lines):
    case = cases.CASES["Llava"]
    processor = case.processor()
    model = save(tmp_path / "model", case.model(processor), processor)
    losses = []
    for seed in (0, 1):
        make_image(40, 40, seed).save(tmp_path / "a.png")
        file = write_lines(tmp_path / "rows.jsonl", [{**row, "images": [str(tmp_path / "a.png")]} for row in chats])
        template = templates.FOLDER / "llava_next.jinja"
        losses.append(run("run_sft", model, tmp_path / "out", train_file=file, chat_template_file=template).losses)
    assert len(losses[0]) == steps
    assert losses[0] != losses[1]
