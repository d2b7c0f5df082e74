"""Teaches SmolLM2 to reason under Qwen3's template, which deletes the reasoning of all but the last turn.

    make conformance-reasoning

A control is trained in the usual way, on the template's one text for each conversation. The exit status is 1 unless our
model reasons in both turns of unseen conversations.
"""

import re
import sys
import tempfile

import datasets
import transformers

from conformance import templates
from procfeatures import Collator, Preprocessor, map_with_processor

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 20


def turn(number):
    answer = {"content": "No." if number % 2 else "Yes.", "reasoning_content": f"It ends in {number % 10}."}
    return [{"role": "user", "content": f"Is {number} even?"}, {"role": "assistant", **answer}]


def as_one_text(batch, tokenizer):
    """The usual recipe: the template's text, with loss on every answer in it."""
    texts = tokenizer.apply_chat_template(batch["messages"], tokenize=False)
    encoded = tokenizer(texts, return_offsets_mapping=True)
    encoded["labels"] = []
    for text, ids, offsets in zip(texts, encoded["input_ids"], encoded.pop("offset_mapping"), strict=True):
        spans = [found.span() for found in re.finditer(r"(?<=assistant\n).*?<\|im_end\|>", text, re.DOTALL)]
        is_answer = [any(start <= at < stop for start, stop in spans) for at, _ in offsets]
        encoded["labels"].append([id if carries else -100 for id, carries in zip(ids, is_answer, strict=True)])
    return encoded


def trained(rows, tokenizer, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    settings = {"max_steps": STEPS, "per_device_train_batch_size": 4, "learning_rate": 1e-4, "save_strategy": "no"}
    args = transformers.TrainingArguments(folder, **settings, report_to=[], disable_tqdm=True)
    transformers.Trainer(model, args, Collator(rows, tokenizer, model=model), rows).train()
    return model.eval()


def count_reasoning(model, tokenizer, prompts):
    batch = Preprocessor(tokenizer, model=model)([{"messages": messages} for messages in prompts])
    made = model.generate(**batch, max_new_tokens=16, do_sample=False)[:, batch["input_ids"].shape[1] :]
    return sum(bool(re.match(r"<think>\nIt ends in \d\.\n</think>", text)) for text in tokenizer.batch_decode(made))


def main():
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    datasets.disable_caching()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.chat_template = (templates.FOLDER / "qwen3.jinja").read_text()
    source = datasets.Dataset.from_dict({"messages": [turn(n) + turn(3 * n + 1) for n in range(10, 90)]})
    unseen = range(501, 509)
    prompts = [turn(n)[:1] for n in unseen], [turn(n) + turn(n + 111)[:1] for n in unseen]
    counts = {}
    for title, options in {"control": {"function": as_one_text}, "ours": {"labels": "assistant"}}.items():
        with tempfile.TemporaryDirectory() as folder:
            model = trained(map_with_processor(source, tokenizer, **options), tokenizer, folder)
        counts[title] = [count_reasoning(model, tokenizer, each) for each in prompts]
        print(
            f"{title}: of {len(unseen)} answers, reasons in {counts[title][0]} first and {counts[title][1]} last ones"
        )
    return counts["ours"] != [len(unseen)] * 2


if __name__ == "__main__":
    sys.exit(main())
