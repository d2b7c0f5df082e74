"""Every copy of a tokenizer gives the ids of the user's own object."""

import copy
import pickle

import pytest
import tokenizers
import transformers
from datasets import Dataset

from procfeatures import Preprocessor, ProcFeaturesError, map_with_processor
from procfeatures.compat.hf_processor import drops_merges, rust_tokenizer
from procfeatures.compat.tokenizer_copies import exact_copy, exact_pickle
from procfeatures.engines import machine
from procfeatures.hashing.objects import digest
from procfeatures.transform import processor_call

# Runs of one character can be split in several ways whose scores tie.
TIES = [f"Returns {character * count}" for character in "-=.*" for count in range(1, 20)]


@pytest.fixture(scope="module")
def own():
    """As a user has it. The shared fixture is a copy."""
    return transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")


def ids_of(rows):
    return [row["input_ids"].tolist() for row in rows]


def unigram(score):
    model = tokenizers.models.Unigram([("<unk>", 0.0), ("a", -1.0), ("aa", score)], 0, False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["stored", "threads", "lazy", "streamed"])
@pytest.mark.parametrize("caller", ["plain", "function"])
def test_ties_break_as_they_do_for_the_user(own, way, caller, monkeypatch):
    source = Dataset.from_dict({"text": TIES})
    options = {"function": lambda batch, given: given(batch["text"])} if caller == "function" else {}
    if way == "threads":
        monkeypatch.setattr(machine, "cores", lambda: 2)
        monkeypatch.setattr(processor_call, "_SECONDS_PER_THREAD", 1e-9)
    source = source.to_iterable_dataset() if way == "streamed" else source
    processed = map_with_processor(source, own, lazy=way == "lazy", batch_size=8, **options)
    assert ids_of(processed) == own(TIES).input_ids
    assert ids_of(pickle.loads(pickle.dumps(processed))) == own(TIES).input_ids


@pytest.mark.slow
def test_a_tokenizer_that_a_function_holds_is_pickled_exactly(own, bert):
    source = Dataset.from_dict({"text": TIES})
    lazy = map_with_processor(source, bert, function=lambda batch, _: own(batch["text"]), lazy=True)
    assert ids_of(pickle.loads(pickle.dumps(lazy))) == own(TIES).input_ids


@pytest.mark.slow
def test_each_tokenizer_of_a_multimodal_processor_is_exact(own, bert):
    processor = transformers.InstructBlipProcessor(transformers.BlipImageProcessor(), bert, own, num_query_tokens=2)
    for copied in (exact_copy(processor, processor), pickle.loads(exact_pickle(processor))):
        assert rust_tokenizer(copied.qformer_tokenizer).to_str() == rust_tokenizer(own).to_str()


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_a_copy_has_every_setting(name, request):
    tokenizer = request.getfixturevalue(name)
    tokenizer.add_tokens(["New York", tokenizers.AddedToken("zz9", lstrip=True, single_word=True)])
    backend = rust_tokenizer(tokenizer)
    backend.enable_padding(direction="left", pad_id=3, pad_to_multiple_of=4)
    backend.enable_truncation(9, stride=2, direction="left")
    backend.encode_special_tokens = True
    shared = exact_copy(tokenizer, tokenizer, share_models=True)
    for copied in (exact_copy(tokenizer, tokenizer), shared, pickle.loads(exact_pickle(tokenizer))):
        assert rust_tokenizer(copied).to_str() == backend.to_str()
        assert rust_tokenizer(copied).encode_special_tokens


def test_later_changes_to_the_users_tokenizer_do_not_reach_a_lazy_dataset(bert, texts):
    rows = texts(10)
    expected = bert(rows).input_ids
    lazy = map_with_processor(Dataset.from_dict({"text": rows}), bert, lazy=True)
    bert.add_tokens(["quick brown"])
    rust_tokenizer(bert).model.max_input_chars_per_word = 2
    rust_tokenizer(bert).normalizer.strip_accents = False
    assert ids_of(lazy) == expected


@pytest.mark.parametrize("lowercase", [True, False])
def test_a_normalizer_that_changed_after_tokens_were_added(bert, lowercase, tmp_path):
    source = Dataset.from_dict({"text": ["FooBar and foobar"]})
    rust_tokenizer(bert).normalizer.lowercase = not lowercase
    bert.add_tokens(["FooBar"])
    assert ids_of(map_with_processor(source, bert)) == bert(source["text"][:]).input_ids
    rust_tokenizer(bert).normalizer.lowercase = lowercase
    with pytest.raises(ProcFeaturesError, match="normalizer was changed after 'FooBar' was added"):
        map_with_processor(source, bert)
    with pytest.raises(ProcFeaturesError, match="normalizer was changed"):
        Preprocessor(bert)
    bert.save_pretrained(tmp_path)
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path, do_lower_case=lowercase)
    assert ids_of(map_with_processor(source, loaded)) == loaded(source["text"][:]).input_ids


@pytest.mark.parametrize("tokens", [["ZORBO", "Zorbo"], ["\n", "\t"]])
def test_added_tokens_that_are_equal_once_normalized(bert, tokens):
    source = Dataset.from_dict({"text": ["a".join(tokens)]})
    as_written = copy.deepcopy(bert)
    as_written.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in tokens])
    assert ids_of(map_with_processor(source, as_written)) == as_written(source["text"][:]).input_ids
    bert.add_tokens(tokens)
    with pytest.raises(ProcFeaturesError, match="picks one of their ids at random"):
        map_with_processor(source, bert)


def test_the_last_digit_of_a_score_changes_the_cache_key():
    first = unigram(-2.0)
    second = unigram(-2.0)
    rust_tokenizer(second).model = tokenizers.models.Unigram([("<unk>", 0), ("a", -1), ("aa", -2 - 2**-51)], 0, False)
    source = Dataset.from_dict({"text": ["aa"]})
    assert first("aa").input_ids != second("aa").input_ids
    for tokenizer in (first, second):
        assert ids_of(map_with_processor(source, tokenizer)) == [tokenizer("aa").input_ids]


@pytest.mark.newest
def test_unigram_sampling_is_kept_and_known():
    tokenizer = unigram(-2.0)
    before = digest(tokenizer)
    rust_tokenizer(tokenizer).model.alpha = 0.5
    assert digest(tokenizer) != before
    assert drops_merges(exact_copy(tokenizer, tokenizer))
    assert drops_merges(pickle.loads(exact_pickle(tokenizer)))


def test_a_tokenizer_with_a_step_in_python_copies_itself(bert):
    class Whole:
        def pre_tokenize(self, text):
            pass

    class CopiesItself(type(bert)):
        def __deepcopy__(self, memo):
            return copy.copy(self)

    bert.__class__ = CopiesItself
    rust_tokenizer(bert).pre_tokenizer = tokenizers.pre_tokenizers.PreTokenizer.custom(Whole())
    assert exact_copy(bert, bert)("a b") == bert("a b")
