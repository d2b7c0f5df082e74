"""Every fast path, listed under the step that it speeds up."""

from procfeatures.fastpath.base import FastPath
from procfeatures.fastpath.distinct_words import DistinctWordsPath
from procfeatures.fastpath.gigatoken import GigatokenPath
from procfeatures.fastpath.image_decode import ImageDecodePath
from procfeatures.fastpath.image_preprocess import ImagePreprocessPath
from procfeatures.fastpath.log_mel import LogMelPath
from procfeatures.fastpath.rust_tokenizer import RustTokenizerPath
from procfeatures.fastpath.small_images import SmallImagesPath
from procfeatures.fastpath.wav_decode import WavDecodePath
from procfeatures.fastpath.waveform import WaveformPath


class FastPaths:
    """The fast paths of one split. Those listed for the same step are tried in order."""

    def __init__(self, is_large_job: bool = False) -> None:
        self.gigatoken = GigatokenPath()
        self.distinct_words = DistinctWordsPath()
        for path in (self.gigatoken, self.distinct_words):
            path.is_on = is_large_job  # A small job would not repay the set-up time.
        #: From a `TextBatch` to `Tokenized`.
        self.tokenize: list[FastPath] = [self.gigatoken, self.distinct_words, RustTokenizerPath()]
        #: From an `ImageFile` to a tensor.
        self.decode_image: list[FastPath] = [ImageDecodePath()]
        #: From an `AudioFile` to its samples.
        self.decode_audio: list[FastPath] = [WavDecodePath()]
        #: From one row's arguments to the processor's outputs.
        self.process_row: list[FastPath] = [ImagePreprocessPath(), LogMelPath(), WaveformPath()]
        #: From the arguments of several rows to the processor's outputs for each.
        self.process_rows = SmallImagesPath()

    def turn_off(self) -> None:
        for path in (*self.tokenize, *self.decode_image, *self.decode_audio, *self.process_row, self.process_rows):
            path.is_on = False
