"""Inputs beyond the limits are bad rows, and cost little."""

import pytest
import transformers
from datasets import Dataset

from procfeatures import ProcFeaturesError, map_with_processor
from procfeatures.transform.function import FunctionCall
from procfeatures.transform.processor_call import ProcessorCall

# Anonymous memory is capped at 3 GB, and each case at 30 s of CPU time.
CAPPED = """
    import resource, time, wave
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30,) * 2)
    import PIL.Image, transformers as t
    from datasets import Dataset
    from procfeatures import ProcFeaturesError, map_with_processor

    def silence(name, seconds):
        with wave.open(name, "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            for _ in range(seconds // 60):
                file.writeframesraw(bytes(2 * 16000 * 60))
        return name

    PIL.Image.new("1", (1, 30_000)).save("thin.png")
    PIL.Image.new("1", (20_000, 20_000)).save("vast.png")
    bert = t.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    cut = {"truncation": True, "max_length": 128}
    for column, value, processor, options in [
        ("image", "thin.png", t.CLIPImageProcessor(), None),
        ("image", "vast.png", t.ViTImageProcessor(), None),
        ("text", "word " * 20_000_000, bert, cut),
        ("audio", silence("long.wav", 3 * 3600), t.Wav2Vec2FeatureExtractor(), None),
        ("audio", silence("long-for-whisper.wav", 1800), t.WhisperFeatureExtractor(), None),
    ]:
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 30, -1))
        try:
            map_with_processor(Dataset.from_dict({column: [value]}), processor, processor_kwargs=options)
        except ProcFeaturesError as error:
            print(error)
"""


@pytest.mark.slow
@pytest.mark.newest
def test_giants_are_refused_as_bad_rows(tmp_path, run_python, script):
    lines = run_python(script(tmp_path, CAPPED)).stdout.splitlines()
    causes = ["1x30000", "400000000 pixels", "found 100,000,000", "found 10,800 s", "1800.00 s long"]
    for line, cause in zip(lines, causes, strict=True):
        assert line.startswith("Row 0, column") and cause in line and 'on_error="skip"' in line


@pytest.mark.newest
def test_a_video_that_would_be_decoded_whole(tmp_path, monkeypatch, video_file):
    monkeypatch.setattr("procfeatures.modalities.size_limits.MOST_VIDEO_PIXELS", 5000)
    source = Dataset.from_dict({"video": [video_file(tmp_path / "a.mp4", 8, 32, 32)]})
    with pytest.raises(ProcFeaturesError, match="found 8 frames of 32x32"):
        map_with_processor(source, transformers.VideoMAEVideoProcessor())
    assert (
        len(map_with_processor(source, transformers.VideoMAEVideoProcessor(), processor_kwargs={"num_frames": 4})) == 1
    )


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize(("kind", "most"), [(ProcessorCall, 20), (FunctionCall, 2200)])
def test_many_bad_rows_need_no_search(bert, monkeypatch, kind, most):
    calls, call = [], kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda *args: calls.append(1) or call(*args))
    source = Dataset.from_dict({"text": ["a word", None] * 1000})
    function = (lambda batch, p: p(batch["text"])) if kind is FunctionCall else None
    processed = map_with_processor(source, bert, function=function, batch_size=500, on_error="skip")
    assert [row for row, _ in processed.skipped] == list(range(1, 2000, 2))
    assert len(calls) < most


@pytest.mark.parametrize("depth", [40, 70, 2000])
def test_deep_nesting_is_explained(bert, depth):
    def function(batch, _):
        value = 1
        for _ in range(depth):
            value = [value]
        return {"x": [value]}

    with pytest.raises(ProcFeaturesError, match="'x' nests over 30 levels"):
        map_with_processor(Dataset.from_dict({"text": ["a"]}), bert, function=function)
    if depth == 40:  # datasets holds no deeper source
        with pytest.raises(ProcFeaturesError, match="'x' nests over 30 levels"):
            map_with_processor(Dataset.from_dict({"text": ["a"], **function(None, None)}), bert)
