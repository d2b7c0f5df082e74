"""The default call for preference pairs under an encoder such as BERT, which reads a prompt and an answer as a pair."""

from operator import ne

from procfeatures.chat.formats import SIDES
from procfeatures.fastpath.tokenizer_base import TextBatch
from procfeatures.modalities.base import ColumnMapping
from procfeatures.processor import Processor
from procfeatures.transform.base import Outputs
from procfeatures.transform.preference_call import check_sides_differ
from procfeatures.transform.processor_call import ProcessorCall, outputs_of


def is_for_encoder(processor: Processor, mapping: ColumnMapping) -> bool:
    is_encoder = processor.is_tokenizer and processor.original.cls_token_id is not None
    return is_encoder and not processor.original.chat_template and mapping.keys() - {"prompt"} == set(SIDES)


class EncoderPairsCall(ProcessorCall):
    sides = tuple(f"{side}_" for side in SIDES)

    def process_batch(self, arguments: dict[str, list]) -> Outputs:
        outputs = Outputs({})
        for prefix, side in zip(self.sides, SIDES, strict=True):
            texts = [arguments[name] for name in ("prompt", side) if name in arguments]
            batch = TextBatch(dict(zip(("text", "text_pair"), texts, strict=False)))
            columns = outputs_of(self.tokenize(self.processor, batch).columns).columns
            outputs.columns.update({prefix + name: column for name, column in columns.items()})
        check_sides_differ(outputs, list(map(ne, *(arguments[side] for side in SIDES))))
        return outputs
